"""One scale for the 16-bit and float images of a source, and their thumbnails under it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.images.deep import Levels, levels_for
from shardmill.ingest import indexes
from shardmill.ingest.indexes import as_mask, first_rows
from shardmill.ingest.measuring import measure_all
from shardmill.ingest.recorder import Recorder
from shardmill.samples.pixels import IMAGE_COLUMNS, picture_keys, read_images
from shardmill.samples.schema import with_columns
from shardmill.store.objects import Store

# Sources without a name, such as one for each split, share a scale.
UNNAMED = ""


class Leveled(NamedTuple):
    samples: pa.Table  # with `black_level` and `white_level` for deep images alone
    levels: dict[str, list[float]]  # by `source_name`
    notes: list[str]


def choose_levels(samples: pa.Table, named: set[str], earlier: Mapping[str, Sequence[float]]) -> Leveled:
    """The levels that the recipe sets, else `earlier` ones while most images fit, else a round range."""
    is_deep = as_mask(samples["depth"].is_valid())
    if not is_deep.any():
        nothing = pa.nulls(len(samples), pa.float64())
        return Leveled(with_columns(samples, {"black_level": nothing, "white_level": nothing}), {}, [])
    black, white, low, high = (
        np.array(samples[name]) for name in ("black_level", "white_level", "low", "high")
    )
    names, floats = samples["source_name"], as_mask(pc.starts_with(samples["depth"], "float"))
    groups = pc.if_else(pc.is_in(names, pa.array(named, pa.string())), names, UNNAMED)
    unset = is_deep & np.isnan(white)
    for group in pc.unique(groups.filter(unset)).to_pylist():
        rows = unset & as_mask(pc.equal(groups, group))
        known = [
            Levels(*earlier[name]) for name in names.filter(rows).unique().to_pylist() if name in earlier
        ]
        if known and np.mean((low[rows] >= known[0].black) & (high[rows] <= known[0].white)) >= 0.5:
            black[rows], white[rows] = known[0]
        else:
            black[rows], white[rows] = levels_for(
                low[rows].min(), high[rows].max(), floats=floats[rows].all()
            )

    levels, notes = {}, []
    for name in names.filter(is_deep).unique().to_pylist():
        rows = is_deep & as_mask(pc.equal(names, name))
        levels[name] = [float(black[rows][0]), float(white[rows][0])]
        note = "16-bit and float images of {} are shown with {:g} as black and {:g} as white"
        note = note.format(name, *levels[name])
        if clipped := int((rows & ((low < black) | (high > white))).sum()):
            note += f", which clips {clipped:,} of them (from {low[rows].min():g} to {high[rows].max():g})"
        notes.append(f"{note}; the source's `levels` sets this. The shards keep their values.")
    columns = {"black_level": pa.array(black, mask=~is_deep), "white_level": pa.array(white, mask=~is_deep)}
    return Leveled(with_columns(samples, columns).drop_columns(["low", "high"]), levels, notes)


def unscaled(samples: pa.Table, store: Store, *, refresh: bool) -> pa.Table:
    """The deep images that have no thumbnails under their levels yet, each once."""
    deep = samples.select(IMAGE_COLUMNS).filter(samples["white_level"].is_valid())
    deep = deep.take(first_rows(picture_keys(deep)))
    found = indexes.scaled_thumbnails(store).lookup(picture_keys(deep))
    return deep if refresh else deep.filter(~as_mask(pc.invert(found["again"])))


def scale_part(rows: pa.Table, store: Store, progress: Callable[[int], None]) -> None:
    with Recorder(store, len(rows), indexes.scaled_thumbnails(store)) as recorder:
        for key, measured in measure_all(zip(picture_keys(rows).to_pylist(), read_images(rows), strict=True)):
            recorder.add(measured={"key": key} | measured)
            progress(1)


def join_scaled(samples: pa.Table, store: Store) -> tuple[pa.Table, list[str]]:
    """Point deep images at their scaled thumbnails. Also gives the segments that they use."""
    is_deep = samples["white_level"].is_valid()
    found = indexes.scaled_thumbnails(store).lookup(pc.if_else(is_deep, picture_keys(samples), None))
    if found["key"].null_count > samples["white_level"].null_count:
        raise DamagedError(store.url, "lost thumbnails during the run; run again")
    columns = {
        name: pc.if_else(found["sha256"].is_valid(), found[name], samples[name])
        for name in ("segment", "gray", "preview", "sharpness", "contrast")
    }
    columns["status"] = pc.if_else(found["reason"].is_valid(), "failed", samples["status"])
    columns["reason"] = pc.coalesce(found["reason"], samples["reason"])
    return with_columns(samples, columns), pc.unique(found["segment"]).drop_null().to_pylist()
