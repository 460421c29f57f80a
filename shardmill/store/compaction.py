"""Rewriting segments without some of their rows. The caller holds a gc lease, and no flow is running.

A rewritten segment gets a new name, so a reference to the old pack fails instead of reading other bytes, and
results that hold such references, being keyed by their content, are not found again. The name sorts directly
after the old one and starts with the same time, so precedence and age stay. Writing its index is the commit:
after a kill the old segment is a leftover, which the next compaction deletes.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.store.history import ORIGINALS, all_records
from shardmill.store.locators import Locator, read_locators
from shardmill.store.objects import Store
from shardmill.store.segments import INDEX, PACK, SPAN, next_name, parse_segment, read_index
from shardmill.store.tables import to_parquet
from shardmill.store.walking import ObjectInfo
from shardmill.threads import thread_map

_COPIED_AT_ONCE = 16 << 20


class Compacted(NamedTuple):
    rows: int
    bytes: int


@dataclass(frozen=True)
class Folder:
    """A folder's `indexes` by segment, newest first. No reader uses its `replaced` and `corrupt` segments."""

    store: Store
    indexes: dict[str, pa.Table]
    replaced: list[str]
    corrupt: list[str]

    def rows(self) -> pa.Table:
        """Every row in order of precedence, with its `segment`.

        A column that a row's index lacks is null. One whose type differs between indexes is left out.
        """
        fields = {(field.name, field.type) for index in self.indexes.values() for field in index.schema}
        types = Counter(name for name, kind in fields if kind != pa.null())
        tables = [
            index.select([column for column in index.column_names if types[column] <= 1]).append_column(
                "segment", pa.repeat(name, len(index))
            )
            for name, index in self.indexes.items()
        ]
        names = pa.schema([("key", pa.string()), ("segment", pa.string())]).empty_table()
        return pa.concat_tables([names, *tables], promote_options="default")

    def split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """One value for each of `rows`, by segment."""
        ends = np.cumsum([len(index) for index in self.indexes.values()], dtype=int)
        return dict(zip(self.indexes, np.split(values, ends)[:-1], strict=True))


def segment_folders(store: Store) -> list[str]:
    """Each folder that has segments: downloads, thumbnails, vectors and so on."""
    paths = (*store.list(ORIGINALS), *store.list("cache"))
    return sorted({path.rpartition("/")[0] for path in paths if parse_segment(path)})


def open_folder(store: Store, objects: Mapping[str, ObjectInfo]) -> Folder:
    """The segments among one folder's objects."""
    segments = {found.name: found for path in objects if (found := parse_segment(path))}
    names = sorted(segments, reverse=True)

    def read(name: str) -> pa.Table | None:
        return read_index(store, name, objects[name + PACK].size if name + PACK in objects else 0)

    folder, seen = Folder(store, {}, [], []), set()
    for name, index in zip(names, thread_map(read, names, 1 if store.is_local else 16), strict=True):
        if segments[name].origin in seen:
            folder.replaced.append(name)
        elif index is None:
            folder.corrupt.append(name)
        else:
            folder.indexes[name] = index
            seen.add(segments[name].origin)
    unfinished = [name for name in folder.corrupt if segments[name].origin in seen]
    corrupt = [name for name in folder.corrupt if name not in unfinished]
    return Folder(store, folder.indexes, folder.replaced + unfinished, corrupt)


def compact(
    store: Store,
    path: str,
    drop: Callable[[pa.Table], np.ndarray | pa.Array | pa.ChunkedArray],
    *,
    delete: bool = True,
) -> Compacted:
    """Remove the rows that `drop` marks in `Folder.rows`, and their bytes. Without `delete`, only count.

    Older rows of a dropped key go too, since they would take its place. So do the segments that no reader
    uses, which may hold the same bytes.
    """
    objects = {name: info for name, info in store.list(path).items() if name.rpartition("/")[0] == path}
    folder, kept = open_folder(store, objects), {}
    if folder.indexes:
        rows = folder.rows()
        marked = pc.fill_null(drop(rows), False).to_numpy(zero_copy_only=False)
        dropped = marked | marked[first_rows(rows["key"])]
        kept = {
            name: folder.indexes[name].filter(~gone)
            for name, gone in folder.split(dropped).items()
            if gone.any()
        }
    unread = [name + suffix for suffix in (INDEX, PACK) for name in (*folder.replaced, *folder.corrupt)]
    compacted = Compacted(
        sum(len(folder.indexes[name]) - len(index) for name, index in kept.items()),
        sum(pack_bytes(folder.indexes[name]) - used_bytes(index) for name, index in kept.items())
        + sum(objects[name].size for name in unread if name in objects),
    )
    if delete:
        store.delete(*unread)
        try:
            # Oldest first, so that a kill never uncovers a superseded row.
            for name in sorted(kept):
                rewrite(store, name, kept[name])
        finally:
            repair_records(store, path)
    return compacted


def first_rows(values: pa.ChunkedArray) -> np.ndarray:
    """For each row, the first row that has its value."""
    return np.asarray(pc.index_in(values, value_set=values.combine_chunks()))


def pack_bytes(index: pa.Table) -> int:
    return int(index.schema.metadata[b"pack_bytes"])


def used_bytes(index: pa.Table) -> int:
    """How much of the pack these rows point at."""
    starts, ends = _ranges(index)
    return int((ends - starts).sum())


def rewrite(store: Store, name: str, index: pa.Table) -> None:
    """Replace a segment by one with just these rows, whose spans point into its pack."""
    if len(index):
        new, (starts, ends) = next_name(name), _ranges(index)
        if size := int((ends - starts).sum()):
            _copy_ranges(store, {name + PACK: (starts, ends)}, new + PACK)
        index = _packed(index, starts, ends, 0)
        try:
            store.flush(*([new + PACK] if size else []))
            index = index.replace_schema_metadata({"pack_bytes": str(size)})
            store.write_durably(new + INDEX, to_parquet(index))
        except OSError:
            if store.read(new + INDEX) is None:  # a write that seems to have failed may have happened
                store.delete(new + PACK)
            raise
    store.delete(name + INDEX)
    store.delete(name + PACK)


def merge(store: Store, indexes: Mapping[str, pa.Table]) -> str:
    """Write one segment with these rows of several that have one schema. It takes the newest one's place.

    The caller deletes the others. Until then they only repeat its rows.
    """
    new, parts, size = next_name(max(indexes)), [], 0
    ranges = {name: _ranges(index) for name, index in indexes.items()}
    for name, index in indexes.items():
        parts.append(_packed(index, *ranges[name], size))
        size += used_bytes(index)
    if size:
        _copy_ranges(store, {name + PACK: own for name, own in ranges.items()}, new + PACK)
    merged = pa.concat_tables(parts).replace_schema_metadata({"pack_bytes": str(size)})
    store.write(new + INDEX, to_parquet(merged))
    return new


def _packed(index: pa.Table, starts: np.ndarray, ends: np.ndarray, first: int) -> pa.Table:
    """The rows as they are once these ranges of their pack lie end to end, from the offset `first` on."""
    shifts = starts - (first + np.cumsum(ends - starts) - (ends - starts))
    for column in _span_columns(index):
        moved = _shifted(index[column].combine_chunks(), starts, shifts)
        index = index.set_column(index.column_names.index(column), column, moved)
    return index


def repair_records(store: Store, *folders: str) -> None:
    """Make each record name these folders' segments as they are called now."""
    if not folders:
        return
    current = defaultdict(list)
    for folder in folders:
        for path in store.list(folder):
            if path.endswith(INDEX) and (segment := parse_segment(path)):
                current[segment.origin].append(segment.name)

    def names_now(used: str) -> list[str]:
        segment = parse_segment(used + INDEX)
        return current[segment.origin] if segment and used.rpartition("/")[0] in folders else [used]

    for history, version, record in all_records(store):
        if (uses := {name for used in record.uses for name in names_now(used)}) != set(record.uses):
            history.write_record(version, record._replace(uses=sorted(uses)))


def _span_columns(index: pa.Table) -> list[str]:
    return [field.name for field in index.schema if field.type == SPAN]


def _ranges(index: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The starts and ends of the stretches of the pack that the rows cover, in order."""
    chunks = [chunk for column in _span_columns(index) for chunk in index[column].chunks]
    spans = pa.chunked_array(chunks, SPAN).drop_null()
    offsets, lengths = (pc.struct_field(spans, name).to_numpy() for name in ("offset", "length"))
    order = np.argsort(offsets)
    starts, ends = offsets[order], np.maximum.accumulate((offsets + lengths)[order])
    if not len(starts):
        return starts, ends
    apart = starts[1:] > ends[:-1]
    return starts[np.r_[True, apart]], ends[np.r_[apart, True]]


def _shifted(spans: pa.StructArray, starts: np.ndarray, shifts: np.ndarray) -> pa.StructArray:
    if not len(starts):
        return spans
    offsets, lengths, crcs = spans.flatten()
    offsets = offsets.fill_null(0).to_numpy()
    moved = offsets - shifts[np.searchsorted(starts, offsets, side="right") - 1]
    return pa.StructArray.from_arrays(
        [pa.array(moved), lengths, crcs], fields=list(SPAN), mask=spans.is_null()
    )


def _copy_ranges(store: Store, ranges: Mapping[str, tuple[np.ndarray, np.ndarray]], target: str) -> None:
    pieces = [
        Locator(store.uri(source), at, min(_COPIED_AT_ONCE, end - at))
        for source, (starts, ends) in ranges.items()
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        for at in range(start, end, _COPIED_AT_ONCE)
    ]
    with store.scratch() as scratch:
        with (scratch / "pack").open("wb") as pack:
            for piece, data in zip(pieces, read_locators(pieces), strict=True):
                if isinstance(data, OSError) or len(data) != piece.length:
                    raise DamagedError(piece.uri, "changed while it was being compacted; try again.")
                pack.write(data)
        store.write(target, scratch / "pack")
