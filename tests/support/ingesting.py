"""The ingest stage as the flow runs it, on a table made from paths and URLs."""

import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from shardmill import ingest
from shardmill.recipe.stages import Download
from shardmill.samples.schema import LISTED, conform
from shardmill.store.files import is_web, redact


def listed(locations):
    def row(number, uri):
        common = {"id": str(number), "source": redact(uri), "uri": uri, "status": "kept"}
        if is_web(uri):
            return common
        stat = os.stat(uri) if os.path.exists(uri) else None
        return common | {"stamp": f"{uri}|{stat and (stat.st_size, stat.st_mtime_ns)}"}

    rows = [row(number, str(location)) for number, location in enumerate(locations)]
    return conform(pa.Table.from_pylist(rows, LISTED), LISTED)


def run_ingest(samples, store, *, part_size=100, refresh=False, progress=lambda count: None, **options):
    """The joined table, and how many images were computed. `options` are those of `download`."""
    samples = samples if isinstance(samples, pa.Table) else listed(samples)
    download = Download(**options)
    plan = ingest.plan(samples, store, download, part_size=part_size, refresh=refresh)
    with ThreadPoolExecutor(ingest.parts_at_once(plan, download)) as pool:
        list(
            pool.map(lambda part: ingest.ingest_part(plan.rows(part), store, download, progress), plan.parts)
        )
    return ingest.join(samples, store, download).samples, sum(map(len, plan.parts))
