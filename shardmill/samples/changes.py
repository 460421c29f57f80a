"""What differs between the kept samples of two versions."""

import json
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import Column, encode, equals, numbers, places, whole
from shardmill.samples.hashing import mix
from shardmill.samples.schema import OBJECTS, USER_PREFIX, conform, user_columns, with_columns

_SHOWN = ["id", "source", "split", "label"]


class Changes(NamedTuple):
    """Each table has `id`, `source`, `split` and `label`, then the columns named below.

    Several labels are joined by commas. One sample can change in several ways at once.
    """

    added: pa.Table  # old_status: null when it was not listed
    removed: pa.Table  # status and reason in the new version: null when it is no longer listed
    relabeled: pa.Table  # old_label
    moved: pa.Table  # old_split
    changed: pa.Table  # old_sha256, sha256
    captions: pa.Table  # old_captions, captions
    objects: pa.Table  # old_objects, objects: how many it had and has
    columns: pa.Table  # column, old_value, value: a row for each value that differs, as text


def compare(
    old: pa.Table, new: pa.Table, objects: tuple[pa.Table | None, pa.Table | None] = (None, None)
) -> Changes:
    """Match two sample tables, and their objects, by id. Only samples that either version keeps count."""
    old, new = _comparable(old), _comparable(new)
    # Each row's number in the other table, or −1. Only rows that changed are copied whole.
    before, after = places(new["id"], old["id"]), np.full(len(old), -1)
    after[before[before >= 0]] = np.flatnonzero(before >= 0)
    was_kept, is_kept = (np.append(equals(table["status"], "kept"), False) for table in (old, new))
    stayed = is_kept[:-1] & was_kept[before]
    came, went = is_kept[:-1] & ~stayed, was_kept[:-1] & ~is_kept[after]

    added = new.select(_SHOWN).filter(came).append_column("old_status", _at(old["status"], before[came]))
    removed = old.select(_SHOWN).filter(went)
    for column in ("status", "reason"):
        removed = removed.append_column(column, _at(new[column], after[went]))

    now, then = np.flatnonzero(stayed), before[stayed]

    def described(differs: np.ndarray, columns: dict[str, Column]) -> pa.Table:
        chosen = np.zeros(len(new), bool)
        chosen[now[differs]] = True
        return with_columns(new.select(_SHOWN).filter(chosen), columns)

    def differing(name: str) -> tuple[np.ndarray, Column, Column]:
        was, has = _column(old, name).take(then), _column(new, name).take(now)
        differs = _differs(was, has)
        return differs, was.filter(differs), has.filter(differs)

    def change(name: str) -> pa.Table:
        differs, was, has = differing(name)
        return described(differs, {f"old_{name}": was, name: has})

    def values(name: str) -> pa.Table:
        differs, was, has = differing(name)
        column = pa.repeat(name.removeprefix(USER_PREFIX), len(was))
        return described(differs, {"column": column, "old_value": _as_text(was), "value": _as_text(has)})

    (old_counts, old_sums), (counts, sums) = _objects_by_sample((old, new), objects)
    differs = old_sums[then] != sums[now]
    theirs = [name for table in (new, old) for name in table.column_names if name.startswith(USER_PREFIX)]
    return Changes(
        added,
        removed,
        change("label"),
        change("split"),
        change("sha256"),
        change("captions"),
        described(differs, {"old_objects": old_counts[then][differs], "objects": counts[now][differs]}),
        pa.concat_tables(
            [values(name) for name in ("group", "repeat", "mask_sha256", *dict.fromkeys(theirs))]
        ),
    )


def _comparable(samples: pa.Table) -> pa.Table:
    """With one text for a sample's labels, and the user's columns under the names that they have today."""
    theirs = {own: USER_PREFIX + published for own, published in user_columns(samples).items()}
    samples = samples.rename_columns([theirs.get(name, name) for name in samples.column_names])
    several = pc.if_else(
        pc.greater(pc.list_value_length(samples["labels"]), 0), pc.binary_join(samples["labels"], ", "), None
    )
    return with_columns(samples, {"label": pc.coalesce(samples["label"], several)})


def _at(column: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    """The values in these rows, and null for −1."""
    return column.take(pa.array(rows, mask=rows < 0))


def _column(table: pa.Table, name: str) -> Column:
    return table[name] if name in table.column_names else pa.nulls(len(table), pa.string())


def _differs(old: Column, new: Column) -> np.ndarray:
    old, new = whole(old), whole(new)
    if old.type != new.type:  # such as a CSV's numbers, which are text, and those of a Parquet file
        old, new = _as_text(old), _as_text(new)
    if old.equals(new):
        return np.zeros(len(new), bool)
    hashes = _hashes(pa.concat_arrays([old, new.cast(old.type)]))
    return hashes[: len(old)] != hashes[len(old) :]


def _as_text(column: Column) -> pa.Array:
    try:
        return whole(column.cast(pa.string()))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        values = column.to_pylist()
        texts = [None if one is None else json.dumps(one, ensure_ascii=False, default=str) for one in values]
        return pa.array(texts, pa.string())


def _hashes(values: pa.Array) -> np.ndarray:
    """A number for each value, which equal values in this array share. Null and an empty list have 0."""
    kind = values.type
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths = numbers(pc.list_value_length(values), 0)
        owner = np.repeat(np.arange(len(values)), lengths)
        place = np.arange(len(owner)) - (lengths.cumsum() - lengths)[owner] + 1
        return _sums(owner, mix(_hashes(pc.list_flatten(values)) ^ mix(place.astype(np.uint64))), len(values))
    if pa.types.is_floating(kind):
        bits = numbers(values.cast(pa.float64()), 0).view(np.uint64)
        return mix(bits + np.uint64(1)) * values.is_valid().to_numpy(zero_copy_only=False)
    plain = _as_text(values) if pa.types.is_nested(kind) or pa.types.is_dictionary(kind) else values
    return mix((encode(plain)[0] + 1).astype(np.uint64))


def _sums(owner: np.ndarray, hashes: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros(count, np.uint64)
    np.add.at(sums, owner, hashes)
    return sums


def _objects_by_sample(
    samples: tuple[pa.Table, pa.Table], objects: tuple[pa.Table | None, pa.Table | None]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each version, each sample's count of objects and a hash of them, whatever their order and ids."""
    old, new = (OBJECTS.empty_table() if one is None else conform(one, OBJECTS) for one in objects)
    hashes = np.ones(len(old) + len(new), np.uint64)
    for name in OBJECTS.names:
        if name not in ("id", "object_id"):
            hashes = mix(hashes ^ _hashes(pa.concat_arrays([whole(old[name]), whole(new[name])])))
    found = []
    for table, own, part in zip(samples, (old, new), np.split(hashes, [len(old)]), strict=True):
        # Place 0 takes the objects of samples that the table lacks.
        owner = places(own["id"], table["id"]) + 1 if len(own) else np.zeros(0, np.int64)
        found.append(
            (np.bincount(owner, minlength=len(table) + 1)[1:], _sums(owner, part, len(table) + 1)[1:])
        )
    return found
