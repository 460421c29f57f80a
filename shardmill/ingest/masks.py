"""Reading each mask once, and checking it against its image."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError, InputError
from shardmill.images.masks import EXPORT_AGAIN, GRAY, IGNORE, MAX_COLORS, measure_mask
from shardmill.ingest import indexes
from shardmill.ingest.indexes import as_mask, first_rows
from shardmill.ingest.reading import why_unread
from shardmill.ingest.recorder import Recorder, Row
from shardmill.ingest.shortages import is_shortage, shortage_error
from shardmill.samples.codes import numbers, sentence
from shardmill.samples.masks import mask_files
from shardmill.samples.pixels import locators
from shardmill.samples.schema import with_columns
from shardmill.store.locators import read_locators
from shardmill.store.objects import Store
from shardmill.threads import thread_map


class Masked(NamedTuple):
    samples: pa.Table
    colors: list[str]  # the colour of each value, as #rrggbb, if the masks are drawn in colours
    uses: list[str]
    notes: list[str]


def unread_masks(samples: pa.Table, store: Store, *, refresh: bool) -> pa.Table:
    """The files of kept samples' masks that are new, each once."""
    files = mask_files(samples).filter(_wanted(samples))
    files = files.take(first_rows(files["stamp"]))
    found = indexes.masks(store).lookup(files["stamp"])
    return files if refresh else files.filter(~as_mask(pc.invert(found["again"])))


def read_part(files: pa.Table, store: Store, progress: Callable[[int], None]) -> None:
    with Recorder(store, len(files), indexes.masks(store)) as recorder:
        measured = thread_map(_measure, read_locators(locators(files)))
        for stamp, row in zip(files["stamp"].to_pylist(), measured, strict=True):
            recorder.add(measured={"key": stamp} | row)
            progress(1)


def _measure(data: bytes | OSError) -> Row:
    if not isinstance(data, OSError):
        return measure_mask(data)
    if is_shortage(data):
        raise shortage_error(data)
    return {"reason": why_unread(data), "again": True}


def join_masks(samples: pa.Table, store: Store, shrunk: np.ndarray, earlier: Sequence[str]) -> Masked:
    """Add the mask columns, and fail the samples whose masks are unusable.

    `shrunk` marks the images that `download.resize` may have shrunk. `earlier` colours keep their places.
    """
    files, wanted = mask_files(samples), _wanted(samples)
    found = indexes.masks(store).lookup(pc.if_else(wanted, files["stamp"], None))
    if (wanted & as_mask(found["key"].is_null())).any():
        raise DamagedError(store.url, "lost what was read of masks during the run; run again")
    read = as_mask(found["mask_sha256"].is_valid())
    orientation, fits = _align(samples, found, shrunk)
    sizes = [sentence(table["width"], "x", table["height"]) for table in (found, samples)]
    misfit = pc.if_else(read & ~fits, sentence("it is ", sizes[0], ", and the image ", sizes[1]), None)
    unread = pc.replace_substring_regex(found["reason"], "^(is|has|does) ", r"it \1 ")
    problems = pc.coalesce(unread, misfit, _doubtful_jpegs(found), _of_the_rarer_kind(found))
    reasons = pc.binary_join_element_wise("its mask ", files["source"], " is unusable: ", problems, "")
    usable = read & as_mask(problems.is_null())
    colors = _colors(found.filter(usable & as_mask(found["colored"])), earlier)
    columns = {
        "status": pc.if_else(reasons.is_valid(), "failed", samples["status"]),
        "reason": pc.coalesce(reasons, samples["reason"]),
        "mask_source": files["source"],
        "mask_sha256": pc.if_else(usable, found["mask_sha256"], None),
        "mask_orientation": pa.array(orientation, pa.int8(), mask=~usable),
    }
    uses = pc.unique(found["segment"]).drop_null().to_pylist()
    return Masked(with_columns(samples, columns), colors, uses, _notes(found.filter(usable), colors))


def _wanted(samples: pa.Table) -> np.ndarray:
    return as_mask(pc.and_(pc.equal(samples["status"], "kept"), mask_files(samples)["uri"].is_valid()))


def _align(samples: pa.Table, masks: pa.Table, shrunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The EXIF orientation that each mask takes from its image, and whether it then has the image's size.

    A mask may be drawn on the displayed picture or on the stored pixels. Where its size doesn't say which,
    it is as most of those whose sizes do, and failing those on the displayed picture.
    """
    width, height, across, down = (
        numbers(table[side]) for table in (samples, masks) for side in ("width", "height")
    )

    def fit(across: np.ndarray, down: np.ndarray) -> np.ndarray:
        alike = np.abs(across * height - down * width) <= np.maximum(across, down)
        return (across > 0) & (((across == width) & (down == height)) | (shrunk & alike & (across > width)))

    orientation = np.where(numbers(masks["orientation"]) == 1, numbers(samples["orientation"]), 1)
    displayed = fit(across, down)
    stored = np.where(orientation > 4, fit(down, across), displayed) & (orientation > 1)
    mostly_stored = (stored & ~displayed).sum() > (displayed & ~stored & (orientation > 4)).sum()
    return np.where(stored & (~displayed | mostly_stored), orientation, 1), displayed | stored


def _doubtful_jpegs(masks: pa.Table) -> pa.Array:
    """A JPEG can lose a small object of value 1 without a trace, so only the others can vouch for it."""
    jpeg, read = as_mask(masks["jpeg"]), as_mask(masks["mask_sha256"].is_valid())
    lists = masks["values"].combine_chunks()
    white = jpeg[np.asarray(pc.list_parent_indices(lists))] & (np.asarray(lists.flatten()) != 0)
    reason = f"it is a JPEG, and too few of those are white on black to trust their values; {EXPORT_AGAIN}"
    return pc.if_else(jpeg & (white.sum() <= (jpeg & ~read).sum()), reason, None)


def _of_the_rarer_kind(masks: pa.Table) -> pa.Array:
    """Numbered colours and a mask's own values would not mean the same classes, so only one kind stays."""
    lists, colored = masks["values"].combine_chunks(), as_mask(masks["colored"])
    owners, values = np.asarray(pc.list_parent_indices(lists)), np.asarray(lists.flatten())
    in_colors, in_values = np.zeros((2, len(masks)), bool)
    in_colors[owners[colored[owners] & (values % GRAY != 0)]] = True
    in_values[owners[~colored[owners] & (values != 0)]] = True
    if in_colors.sum() > in_values.sum():
        return pc.if_else(in_values, "it is grey or has a palette, and most masks are drawn in RGB", None)
    return pc.if_else(in_colors, "it is drawn in RGB, and most masks are grey or have a palette", None)


def _colors(masks: pa.Table, earlier: Sequence[str]) -> list[str]:
    """Black is 0, and the others follow in the order of their codes. RGB masks of only greys need none."""
    seen = pc.unique(pc.list_flatten(masks["values"])).to_pylist()
    if not (seen and (earlier or any(color % GRAY for color in seen))):
        return []
    colors = list(dict.fromkeys([*earlier, *(f"#{color:06x}" for color in sorted({0, *seen}))]))
    if len(colors) > MAX_COLORS:
        raise InputError(
            f"The masks have {len(colors):,} colours between them, over the limit of {MAX_COLORS}; save them "
            "as grey or palette PNGs, without blending at the edges."
        )
    return colors


def _notes(masks: pa.Table, colors: list[str]) -> list[str]:
    if colors:
        return [f"The masks' {len(colors)} colours became the values that mask_colors in dataset.json lists."]
    values = set(pc.unique(pc.list_flatten(masks["values"])).to_pylist())
    if values - {0} in ({IGNORE}, {IGNORE * GRAY}):
        return [
            "The masks hold only 0 and 255. A loader pads with 255, so give it another ignore_index, such "
            "as -100, and train on mask == 255."
        ]
    return []
