"""The outcomes of ingest as columns of the sample table, and forgetting those that proved wrong."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.ingest import indexes
from shardmill.ingest.recorder import Recorder
from shardmill.recipe.stages import Download
from shardmill.samples.schema import INGESTED, with_columns
from shardmill.store.objects import Store
from shardmill.store.segments import INDEX, PACK
from shardmill.store.tables import from_parquet


class Joined(NamedTuple):
    samples: pa.Table
    uses: list[str]  # the segments that the rows lean on, as store paths without a suffix


def join(samples: pa.Table, store: Store, download: Download) -> Joined:
    """Add the INGESTED columns and mark the failed rows, once every part of the plan has run."""
    known = indexes.look_up(samples, store, download)
    fetched, measured = known.fetched, known.measured
    reasons = pc.coalesce(fetched["reason"], measured["reason"])
    failed, ingested = indexes.as_mask(reasons.is_valid()), indexes.as_mask(measured["sha256"].is_valid())
    if lost := int((known.wanted & ~failed & ~ingested).sum()):
        raise DamagedError(store.url, f"lost what was ingested of {lost:,} images during the run; run again")

    hashes = measured["sha256"].combine_chunks()
    columns = {field.name: measured[field.name] for field in indexes.MEASURES} | {
        "segment": pc.if_else(ingested, measured["segment"], None),
        "image": hashes.dictionary_encode().indices,
    }
    columns = {name: columns[name] for name in INGESTED.names} | {
        "status": pc.if_else(failed, "failed", samples["status"]),
        "reason": pc.coalesce(reasons, samples["reason"]),
    }
    # No URL is left in `uri`, where its secrets would travel on into the store.
    web = indexes.is_web(samples["uri"])
    for name, values in indexes.pack_locators(fetched, store).items():
        columns[name] = pc.if_else(web, values, samples[name])
    uses = (pc.unique(table["segment"]).drop_null().to_pylist() for table in (fetched, measured))
    return Joined(with_columns(samples, columns), sorted(name for names in uses for name in names))


def forget(rows: pa.Table, store: Store) -> None:
    """Make the next plan read or download these rows again. They have `pixels.IMAGE_COLUMNS`."""
    gone = {"reason": "changed during the run", "again": True}
    downloads = rows.filter(rows["stamp"].is_null())
    with Recorder(store, len(rows)) as recorder:
        for stamp in pc.unique(rows["stamp"].drop_null()).to_pylist():
            recorder.add(measured={"key": stamp} | gone)
        for pack in pc.unique(downloads["uri"].drop_null()).to_pylist():
            offsets = downloads.filter(pc.equal(downloads["uri"], pack))["offset"]
            for key in _keys_at(store, pack, offsets):
                recorder.add(fetched={"key": key} | gone)


def _keys_at(store: Store, pack: str, offsets: pa.ChunkedArray) -> list[str]:
    """The keys of the originals at these offsets. Without a sound index, they are misses already."""
    segment = (store.path_of(pack) or "").removesuffix(PACK)
    try:
        index = from_parquet(store.read(segment + INDEX) or b"", ["key", "original"])
    except (pa.ArrowException, OSError):
        return []
    here = pc.is_in(pc.struct_field(index["original"], "offset"), offsets.combine_chunks())
    return list(index["key"].filter(here).to_pylist())
