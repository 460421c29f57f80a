"""Images that several rows name: a row for each box, for each label or for each caption."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import some
from shardmill.samples.schema import USER_PREFIX, conform, with_columns, with_whole_labels
from shardmill.sources.readers.annotation_files import ROW_OBJECTS
from shardmill.sources.result import Found, counted
from shardmill.sources.tables.boxes import BOX
from shardmill.sources.tables.columns import label_columns, lists_of, text_lists

# Where fewer images have rows with different labels, those are slips, which the audit deals with.
_LEAST_MULTI_LABEL = 0.05
_NAMELESS_CLASS = "object"


def by_image(samples: pa.Table, where: str, *, several_labels: bool = False) -> Found:
    """A sample for each image of a table of boxes or labels, and otherwise for each row."""
    images = pc.coalesce(samples["stamp"], samples["uri"], samples["source"]).combine_chunks()
    located = images.filter(samples["uri"].is_valid().combine_chunks())
    repeats = len(located) - pc.count_distinct(located).as_py()
    if BOX in samples.column_names:
        return _with_objects(samples, _owners(samples, images), where)
    if not repeats and not samples["uri"].null_count:
        return Found(samples)
    if "label" in samples.column_names:
        owners = _owners(samples, images)
        count = owners.max() + 1
        differ = _differ(samples["label"], owners)
        if differ.any() and (several_labels or len(np.unique(owners[differ])) >= _LEAST_MULTI_LABEL * count):
            note = f"{where} has a row for each label, so its {len(samples):,} rows are {count:,} images."
            return Found(_merged(samples, owners), notes=[note])
    if not repeats:
        return Found(samples)
    note = f"{where} has {counted(repeats, 'row')} whose image an earlier row names too."
    return Found(_share_captions(samples, images), notes=[note])


def _owners(samples: pa.Table, images: pa.Array) -> np.ndarray:
    """Each row's sample. An image in two splits is two, so that the audit sees the leak."""
    if "split" in samples.column_names:
        images = pc.binary_join_element_wise(samples["split"].fill_null("").combine_chunks(), images, "\0")
    return np.asarray(images.dictionary_encode().indices, np.int64)


def _firsts(owners: np.ndarray) -> np.ndarray:
    return np.unique(owners, return_index=True)[1]


def _differ(column: pa.ChunkedArray, owners: np.ndarray) -> np.ndarray:
    """Which rows hold another value than their sample's first row."""
    first = column.take(_firsts(owners)[owners])
    try:
        unequal = pc.coalesce(pc.not_equal(column, first), pc.xor(column.is_null(), first.is_null()))
    except pa.ArrowNotImplementedError:
        return np.array(
            [one != other for one, other in zip(column.to_pylist(), first.to_pylist(), strict=True)]
        )
    return np.asarray(unequal)


def _merged(samples: pa.Table, owners: np.ndarray) -> pa.Table:
    """A user's column that differs among an image's rows becomes a list, with a value for each row."""
    merged = samples.take(_firsts(owners))
    columns: dict[str, pa.Array] = {}
    if "label" in samples.column_names:
        several = "labels" in samples.column_names
        labels = with_whole_labels(samples)["labels"] if several else text_lists(samples["label"])
        columns |= label_columns(_united(labels, owners, len(merged)))
    if "captions" in samples.column_names:
        columns["captions"] = _united(samples["captions"], owners, len(merged))
    order = np.argsort(owners, kind="stable")
    offsets = pa.array(np.concatenate([[0], np.cumsum(np.bincount(owners))]), pa.int32())
    for name in samples.column_names:
        if name.startswith(USER_PREFIX) and _differ(samples[name], owners).any():
            columns[name] = pa.ListArray.from_arrays(offsets, samples[name].take(order).combine_chunks())
    return with_columns(merged, columns)


def _united(lists: pa.Array | pa.ChunkedArray, owners: np.ndarray, count: int) -> pa.ListArray:
    """For each of `count` owners, the distinct texts of its rows' lists, in order."""
    own = np.repeat(owners, np.asarray(pc.list_value_length(lists).fill_null(0)))
    pairs = pa.table({"row": own, "text": pc.list_flatten(lists), "order": np.arange(len(own))})
    pairs = pairs.group_by(["row", "text"]).aggregate([("order", "min")])
    pairs = pairs.sort_by([("row", "ascending"), ("order_min", "ascending")])
    return lists_of(pairs["text"].combine_chunks(), np.asarray(pairs["row"], np.int64), count)


def _share_captions(samples: pa.Table, images: pa.Array) -> pa.Table:
    """With one row a caption, an image's first row gets them all: it is the one that the audit keeps."""
    if "captions" not in samples.column_names:
        return samples
    owners = np.concatenate([np.asarray(pc.index_in(images, images)), np.arange(len(samples))])
    twice = pa.concat_arrays([samples["captions"].combine_chunks()] * 2)
    return with_columns(samples, {"captions": _united(twice, owners, len(samples))})


def _with_objects(samples: pa.Table, owners: np.ndarray, where: str) -> Found:
    boxes = samples[BOX].combine_chunks()
    given = np.asarray(boxes.is_valid())
    values = np.full((len(samples), 4), np.nan)
    values[given] = np.asarray(boxes.flatten()).reshape(-1, 4)
    if "label" not in samples.column_names:
        samples = with_columns(samples, {"label": pc.if_else(given, _NAMELESS_CLASS, None)})
    usable = np.isfinite(values).all(axis=1) & np.asarray(samples["label"].is_valid())
    columns = {"row": owners, "label": samples["label"], "bbox": boxes, "area": values[:, 2:].prod(axis=1)}
    columns |= dict.fromkeys(("iscrowd", "difficult"), np.zeros(len(samples), bool))
    objects = conform(pa.table(columns).filter(usable).sort_by("row"), ROW_OBJECTS)
    notes = []
    if (lost := given & ~usable & np.asarray(samples["reason"].is_null())).any():
        notes.append(
            f"Boxes of {where} left out because they have no class or no four usable numbers: "
            f"{lost.sum():,}, in {some(pc.unique(samples['key'].filter(lost)).to_pylist())}."
        )
        # Without any of its boxes, an image would pass for background.
        bare = lost & ~np.isin(owners, owners[usable])
        reasons = pc.if_else(np.isin(owners, owners[bare]), "none of its boxes can be used", None)
        labels = pc.if_else(lost, None, samples["label"])
        samples = with_columns(samples, {"reason": pc.coalesce(samples["reason"], reasons), "label": labels})
    merged = _merged(samples.drop_columns(BOX), owners)
    # A row without a box may lack the frame too.
    framed = np.lexsort((~usable, owners))[np.searchsorted(np.sort(owners), np.arange(len(merged)))]
    columns = {side: samples[side].take(framed) for side in ("drawn_width", "drawn_height")}
    columns["labels"] = merged["labels"].fill_null(pa.scalar([], pa.list_(pa.string())))
    return Found(with_columns(merged, columns), objects, notes=notes)
