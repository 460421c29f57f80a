"""The outcomes of ingest as columns of the sample table, and invalidating those that proved wrong."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.ingest import indexes
from shardmill.ingest.indexes import as_mask
from shardmill.ingest.lookup import look_up
from shardmill.ingest.recorder import Recorder
from shardmill.recipe.stages import Download
from shardmill.samples.masks import MASK_FILE
from shardmill.samples.schema import INGESTED, USER_PREFIX, with_columns
from shardmill.store.objects import Store
from shardmill.store.tombstones import FORGOTTEN

# The columns, beside the user's, that may give a forgotten image away.
_ABOUT_IMAGE = ("captions", "tokens", MASK_FILE)


class Joined(NamedTuple):
    samples: pa.Table
    uses: list[str]  # the segments that the rows use, as store paths without a suffix
    notes: list[str]  # for the run's summary


def join(samples: pa.Table, store: Store, download: Download) -> Joined:
    """Add the INGESTED columns and mark the failed and forgotten rows, once the plan's parts have run."""
    known = look_up(samples, store, download)
    fetched, measured = known.fetched, known.measured
    reasons = pc.coalesce(fetched["reason"], measured["reason"])
    forgotten = known.tombstoned | as_mask(pc.equal(reasons, FORGOTTEN))
    uses = (pc.unique(table["segment"]).drop_null().to_pylist() for table in (fetched, measured))
    segments = sorted(name for names in uses for name in names)
    if forgotten.any():
        fetched, measured = _blanked(fetched, forgotten), _blanked(measured, forgotten)
        said = [name for name in samples.column_names if name in _ABOUT_IMAGE or name.startswith(USER_PREFIX)]
        blanked = _blanked(samples.select(said), forgotten)
        samples = with_columns(samples, {name: blanked[name] for name in said})
    failed, ingested = as_mask(reasons.is_valid()), as_mask(measured["sha256"].is_valid())
    if lost := int((known.wanted & ~failed & ~ingested).sum()):
        raise DamagedError(store.url, f"lost what was ingested of {lost:,} images during the run; run again")

    hashes = measured["sha256"].combine_chunks()
    columns = {field.name: measured[field.name] for field in indexes.MEASURES} | {
        "segment": pc.if_else(ingested, measured["segment"], None),
        "image": hashes.dictionary_encode().indices,
    }
    columns["depth"] = pc.if_else(measured["low"].is_valid(), measured["depth"], None)
    if columns["depth"].null_count < len(samples):
        columns |= {name: measured[name] for name in ("low", "high")}  # for `levels.choose_levels`
    absent = {field.name: pa.nulls(len(samples), field.type) for field in INGESTED}
    columns = {name: nulls for name, nulls in absent.items() if name not in samples.column_names} | columns
    columns |= {
        "status": pc.if_else(forgotten, "filtered", pc.if_else(failed, "failed", samples["status"])),
        "reason": pc.if_else(forgotten, FORGOTTEN, pc.coalesce(reasons, samples["reason"])),
    }
    # No URL is left in `uri`, where its secrets would travel on into the store.
    web = indexes.is_web(samples["uri"])
    for name, values in indexes.pack_locators(fetched, store).items():
        columns[name] = pc.if_else(web, values, samples[name])
    counts = {
        "Images left out because they were taken down": forgotten.sum(),
        "Images smaller than download.resize asks for, because their URLs now fail": (
            as_mask(fetched["failed_since"].is_valid()) & ingested
        ).sum(),
    }
    notes = [f"{text}: {count:,}." for text, count in counts.items() if count]
    return Joined(with_columns(samples, columns), segments, notes)


def _blanked(table: pa.Table, rows: np.ndarray) -> pa.Table:
    return table.take(pa.array(np.arange(len(table)), mask=rows))


def invalidate(rows: pa.Table, store: Store) -> None:
    """Make the next plan read these rows again. They are those of an `ImagesChangedError`.

    A stored original is checked then, and downloaded again only if it is corrupt.
    """
    cache = indexes.masks(store) if "mask_sha256" in rows.column_names else None
    with Recorder(store, len(rows), cache) as recorder:
        for key in pc.unique(pc.coalesce(rows["stamp"], rows["sha256"])).to_pylist():
            recorder.add(measured={"key": key, "reason": "changed during the run", "again": True})
