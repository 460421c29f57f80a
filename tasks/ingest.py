"""The ingest stage: find the misses, read them in parts, and join what is known to the listing."""

from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from shardmill import ingest
from shardmill.ingest.planning import host_names
from shardmill.store.keys import table_key
from shardmill.store.results import Result
from shardmill.store.versions import SAMPLES
from shardmill.tasks.execution.meters import meter
from shardmill.tasks.support.caching import Run, Step, stage_task, stored
from shardmill.tasks.support.parts import Part, folders_of, store_parts
from shardmill.tasks.support.table import check_failures


@dataclass(frozen=True)
class IngestPlan:
    parts: list[Part]
    at_once: int


@stage_task("ingest", "ingest: find new images")
def plan_ingest(run: Run, listing: Result) -> Step[IngestPlan]:
    samples, recipe = listing.table(SAMPLES), run.recipe
    plan = ingest.plan(
        samples,
        run.store,
        recipe.download,
        part_size=recipe.compute.part_size,
        refresh="ingest" in run.refresh,
    )
    if not (run.dry or recipe.compute.ray):
        ingest.start_decoders(len(plan.parts))
    tables = [plan.rows(part) for part in plan.parts]
    parts = [
        replace(part, follows=number > 0 and _share_a_host(tables[number - 1], tables[number]))
        for number, part in enumerate(store_parts(run, tables))
    ]
    at_once = recipe.compute.workers or ingest.parts_at_once(plan, recipe.download)
    return Step(IngestPlan(parts, at_once), cached=not parts, reused=plan.reused, uses=folders_of(parts))


def _share_a_host(first: pa.Table, second: pa.Table) -> bool:
    """Downloads are in order of host, so only the rows at the cut can."""
    ends = pa.concat_tables([first.slice(len(first) - 1), second.slice(0, 1)])
    return all(ends["fetch"].to_pylist()) and len(host_names(ends["url"]).unique()) == 1


@stage_task("ingest", "ingest: {part}")
def ingest_part(run: Run, part: Part) -> Step[None]:
    ingest.ingest_part(part.table(), run.store, run.recipe.download, meter().counter(str(part)))
    return Step(None, computed=part.size)


@stage_task("ingest", "ingest: join")
def join_ingested(run: Run, listing: Result, unread: list[Part]) -> Step[Result]:
    """`unread` are the parts that a dry run passed over."""
    samples = listing.table(SAMPLES)
    if unread:
        new = pa.concat_tables(part.table() for part in unread)["source"]
        samples = samples.filter(pc.invert(pc.is_in(samples["source"], value_set=new)))
    joined = ingest.join(samples, run.store, run.recipe.download)
    if not unread:
        check_failures(joined.samples, run.recipe.max_failed)
    result, cached = stored(run, f"ingested/{table_key(joined.samples)}", {SAMPLES: joined.samples}, {})
    return Step(result, cached, uses=[result.folder, *joined.uses])
