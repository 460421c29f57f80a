"""CSV, TSV and plain lists, as people save them. Every cell stays text, and no row is lost."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator

import pyarrow as pa

from shardmill.errors import InputError
from shardmill.recipe.sources import TableColumns
from shardmill.samples.delimiters import DELIMITERS, HEAD_LINES, find_header, split_rows, unquoted
from shardmill.sources.files.entries import to_table
from shardmill.sources.files.images import IMAGE_SUFFIXES
from shardmill.sources.limits import Blanks, check_columns
from shardmill.sources.tables.columns import PROBLEM, find_roles, no_location_column

# So that no file makes reading take time in the square of its size.
_MOST_STRAY_DELIMITERS = 32
_SUFFIX = rf"\.(?:{'|'.join(IMAGE_SUFFIXES)})"
_has_image_suffix = re.compile(rf"(?i){_SUFFIX}([?#]|$)").search
_has_more_cells = re.compile(rf"(?i)\t|{_SUFFIX}\"?\s*[,;|]|[,;|]\s*\"?https?://").search
_is_url = re.compile(r"\w+://\S+").fullmatch
_numbered_path = re.compile(rf"(?i)(.*{_SUFFIX})\s+([0-9]+)").fullmatch


def read_delimited(text: str, name: str, wanted: TableColumns) -> pa.Table:
    lines = io.TextIOWrapper(io.BytesIO(text.replace("\0", "").encode()), "utf-8", newline=None)
    head = list(itertools.islice(filter(str.strip, lines), HEAD_LINES))
    lines.seek(0)
    if not head:
        raise InputError(f"{name} is empty; list one image a row.")
    # The header is the first row that holds the most known names. What stands above it is a title.
    if not (found := find_header(head, lambda header: _known_names(header.cells, wanted))):
        return _plain_list(lines, head, name, wanted)
    rows = split_rows(itertools.dropwhile(found.line.__ne__, lines), found.delimiter)
    header = next(rows)
    check_columns(name, len(header))
    if not find_roles(header, wanted).keys() & {"path", "url"}:  # a quote in it ran on into the next line
        raise no_location_column(name, header, wanted)
    return _table(header, rows, found.delimiter, wanted, Blanks(name))


def is_location(text: str) -> bool:
    return bool(_is_url(text) or _ends_as_image(text))


def _ends_as_image(text: str) -> bool:
    return any(map(_has_image_suffix, text.rsplit(maxsplit=1)[-1:]))


def _known_names(cells: list[str], wanted: TableColumns) -> tuple[int, bool] | None:
    roles = find_roles(cells, wanted)
    return (len(roles), len(cells) > 1) if roles.keys() & {"path", "url"} else None


def _table(
    header: list[str], rows: Iterator[list[str]], delimiter: str, wanted: TableColumns, blanks: Blanks
) -> pa.Table:
    roles = find_roles(header, wanted)
    place = header.index(roles.get("url") or roles["path"])
    width = len(header)

    def fitted(row: list[str], number: int) -> list[str | None]:
        blanks.add(max(0, width - len(row)), number)
        return _fit(row, width, place, delimiter)

    filled = (
        [*row, None] if len(row) == width else fitted(row, number)
        for number, row in enumerate(rows)
        if row != header and "".join(row).strip()
    )
    schema = pa.schema((name, pa.string()) for name in [*_distinct(header), PROBLEM])
    table = to_table(filled, schema)
    # Spreadsheets save columns that have neither a name nor a value.
    unused = [
        name
        for name, given in zip(schema.names, header, strict=False)
        if not given.strip() and not any(table[name].unique().to_pylist())
    ]
    return table.drop_columns(unused)


def _distinct(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, name in enumerate(header, 1):
        name = name.strip() or f"column_{number}"
        while name in names:
            name = f"{name}_{number}"
        names[name] = None
    return list(names)


def _fit(row: list[str], width: int, place: int, delimiter: str) -> list[str | None]:
    """A row of the header's width, then what is wrong with it, if anything."""
    while len(row) > width and not row[-1].strip():
        if len(row) <= width + _MOST_STRAY_DELIMITERS and _splits_location(row, width, place, delimiter):
            break
        row.pop()
    if len(row) <= width:
        return [*row, *[""] * (width - len(row)), None]
    if _splits_location(row, width, place, delimiter) or (width == 1 and _is_url(row[0])):
        end = place + len(row) - width + 1
        return [*row[:place], delimiter.join(row[place:end]), *row[end:], None]
    problem = f"the row has {len(row)} cells and the header {width}; quote any cell that holds {delimiter!r}"
    return [*row[:width], problem]


def _splits_location(row: list[str], width: int, place: int, delimiter: str) -> bool:
    """Whether the extra cells plainly come from unquoted commas in the path or URL."""
    pieces = row[place : place + len(row) - width + 1]
    joined = delimiter.join(pieces)
    if _ends_as_image(pieces[0]):
        return "?" in pieces[0] and bool(pieces[-1]) and place == width - 1 and bool(_is_url(joined))
    if _ends_as_image(joined):
        return " " not in pieces[0] if _is_url(pieces[-1]) else True
    return place == width - 1 and bool(pieces[-1]) and bool(_is_url(joined))


def _plain_list(lines: Iterable[str], head: list[str], name: str, wanted: TableColumns) -> pa.Table:
    """One path or URL a line, or a path and a class number, as ImageNet's lists have."""
    seen = list(_items(head))
    numbered = bool(seen) and all(map(_numbered_path, seen))
    located = [item for item in seen if is_location(item)]
    titles = list(itertools.takewhile(lambda item: item not in located, seen)) if located else []
    cells = sum(bool(_has_more_cells(item)) for item in seen) * 2 > len(seen)
    unnamed = any(mark in title for title in titles[-1:] for mark in DELIMITERS if mark in located[0])
    stems = not located and not any(mark in item for item in seen for mark in DELIMITERS)
    if wanted.path or wanted.url or not (numbered or stems or (located and not cells and not unnamed)):
        first = find_header(head[:1], lambda header: len(header.cells))
        raise no_location_column(name, first.cells if first else [], wanted)
    items = itertools.islice(_items(lines), len(titles), None)
    if not numbered:
        return pa.table({"path": pa.array(items, pa.string())})
    pairs = (match.groups() if (match := _numbered_path(item)) else (item, None) for item in items)
    return to_table(pairs, pa.schema({"path": pa.string(), "label": pa.string()}))


def _items(lines: Iterable[str]) -> Iterator[str]:
    return (item for line in lines if (item := unquoted(line)) and not item.startswith("#"))
