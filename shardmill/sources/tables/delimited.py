"""CSV, TSV and plain lists, as people save them. Every cell stays text, and no row is lost."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa

from shardmill.errors import InputError
from shardmill.recipe.sources import TableColumns
from shardmill.samples.delimiters import DELIMITERS, HEAD_LINES, find_header, split_rows, unquoted
from shardmill.sources.files.entries import to_table
from shardmill.sources.limits import Blanks, check_columns
from shardmill.sources.tables.columns import PROBLEM, find_roles, no_location_column
from shardmill.sources.tables.guessing import IMAGE_SUFFIX, ends_as_image, guess_header, is_location, is_url

# So that no file makes reading take time in the square of its size.
_MOST_STRAY_DELIMITERS = 32
_GUESSED_ROWS = 2000
_has_more_cells = re.compile(rf"(?i)\t|{IMAGE_SUFFIX}\"?\s*[,;|]|[,;|]\s*\"?https?://").search
_numbered_path = re.compile(rf"(?i)(.*{IMAGE_SUFFIX})\s+([0-9]+)").fullmatch
_SPACE_AFTER_PATH = re.compile(rf"(?i)(?<=\S)({IMAGE_SUFFIX}\"?) +(?=\S)")
_is_id_heading = re.compile(r"(?i)((image|img)[ _]?)?(id|name)([ _]?code)?").fullmatch
_is_id = re.compile(r"[\w./\\-]*\d[\w./\\-]*").fullmatch


def read_delimited(text: str, name: str, wanted: TableColumns, header: list[str] | None = None) -> pa.Table:
    """`header` names the columns of a file that has no header row."""
    lines = io.TextIOWrapper(io.BytesIO(text.replace("\0", "").encode()), "utf-8", newline=None)
    head = list(itertools.islice(filter(str.strip, lines), HEAD_LINES))
    lines.seek(0)
    if not head:
        raise InputError(f"{name} is empty; list one image a row.")
    if header:
        return _with_header(lines, head, header, name, wanted)
    # The header is the first row that holds the most known names. What stands above it is a title.
    if not (found := find_header(head, lambda header: _known_names(header.cells, wanted))):
        table = None if wanted.path or wanted.url else _without_header(lines, head, name, wanted)
        lines.seek(0)
        return _plain_list(lines, head, name, wanted) if table is None else table
    header = next(split_rows(itertools.dropwhile(found.line.__ne__, lines), found.delimiter))
    if not find_roles(header, wanted).keys() & {"path", "url"}:  # a quote in it ran on into the next line
        raise no_location_column(name, header, wanted)
    lines.seek(0)
    return _table(header, itertools.dropwhile(found.line.__ne__, lines), found.delimiter, wanted, name)


def _with_header(
    lines: Iterable[str], head: list[str], header: list[str], name: str, wanted: TableColumns
) -> pa.Table:
    if not find_roles(header, wanted).keys() & {"path", "url"}:
        raise InputError(f"The header given for {name} has no path or url; name that column path.")
    fitting = Counter(
        mark for mark in DELIMITERS + " " for row in split_rows(head, mark) if len(row) == len(header)
    )
    if not fitting:
        raise InputError(f"No row of {name} has {len(header)} cells; correct its source's header.")
    return _table(header, _uncommented(lines), fitting.most_common(1)[0][0], wanted, name)


def _without_header(
    lines: Iterable[str], head: list[str], name: str, wanted: TableColumns
) -> pa.Table | None:
    """A table whose first row already names an image. None for a plain list, and for an unknown header."""
    seen = list(_items(head))
    if all(map(_numbered_path, seen)) or 2 * sum(map(_is_one_location, seen)) > len(seen):
        return None
    lines = _uncommented(lines)
    if not any(map(_has_more_cells, seen)) and 2 * sum(
        bool(_SPACE_AFTER_PATH.search(one)) for one in seen
    ) > len(seen):
        lines = (_SPACE_AFTER_PATH.sub("\\1\t", line, count=1) for line in lines)
    start = list(itertools.islice(filter(str.strip, lines), _GUESSED_ROWS))

    def located(mark: str) -> list[list[str]]:
        rows = (next(split_rows([line], mark), []) for line in start[:HEAD_LINES])
        return [
            row if len(row) > 1 and any(is_location(cell.strip()) for cell in row) else [] for row in rows
        ]

    # Commas are common in captions and URLs, so any other delimiter that serves as well is the one.
    delimiter = max("\t;|,", key=lambda mark: sum(map(bool, located(mark))))
    if not any(rows := located(delimiter)):
        return None
    width = Counter(len(row) for row in rows if row).most_common(1)[0][0]
    first = next(at for at, row in enumerate(rows) if row)
    if first and sum(map(bool, next(split_rows([start[first - 1]], delimiter)))) > 1:
        return None
    cells = (next(split_rows([line], delimiter)) for line in start[first:])
    if not (header := guess_header([row for row in cells if len(row) == width])):
        raise InputError(
            f"{name} has no header row, and its {width} columns can't be told apart; add a header row, or "
            "name them in its source, as in header: [path, label, other]."
        )
    return _table(header, itertools.chain(start[first:], lines), delimiter, wanted, name)


def _is_one_location(item: str) -> bool:
    return is_location(item) and not _has_more_cells(item) and not re.match(r"[^/.]*[,;|]\S", item)


def _uncommented(lines: Iterable[str]) -> Iterator[str]:
    return itertools.dropwhile(lambda line: line.startswith("#") or not line.strip(), lines)


def _are_rows(rows: list[list[str]], width: int, place: int, delimiter: str) -> bool:
    """Whether lines that quotes join are rows of their own: the first names an image, and so does another."""
    first, *others = (row for row in rows if len(row) >= width) if len(rows[0]) >= width else [[]]
    if not first:
        return False
    own = unquoted(first[place])
    for names_image in (ends_as_image, is_url, _is_id):
        # A caption's commas shift the cells after it.
        if names_image(own) or (place and names_image(unquoted(first[place - width]))):
            return any(
                names_image(unquoted(row[at])) for row in others for at in {place, place and place - width}
            )
    return delimiter == "\t" and bool(others)


def _known_names(cells: list[str], wanted: TableColumns) -> tuple[int, bool] | None:
    if any(map(is_location, cells)):  # a row whose label is `key` or `image`
        return None
    roles = find_roles(cells, wanted)
    return (len(roles), len(cells) > 1) if roles.keys() & {"path", "url"} else None


def _table(
    header: list[str], lines: Iterable[str], delimiter: str, wanted: TableColumns, name: str
) -> pa.Table:
    """A row that repeats the header is passed over."""
    check_columns(name, len(header))
    roles = find_roles(header, wanted)
    place = header.index(roles.get("url") or roles["path"])
    width, blanks = len(header), Blanks(name)
    rows = split_rows(lines, delimiter, partial(_are_rows, width=width, place=place, delimiter=delimiter))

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
    if _splits_location(row, width, place, delimiter) or (width == 1 and is_url(row[0])):
        end = place + len(row) - width + 1
        return [*row[:place], delimiter.join(row[place:end]), *row[end:], None]
    problem = f"the row has {len(row)} cells and the header {width}; quote any cell that holds {delimiter!r}"
    return [*row[:width], problem]


def _splits_location(row: list[str], width: int, place: int, delimiter: str) -> bool:
    """Whether the extra cells plainly come from unquoted commas in the path or URL."""
    pieces = row[place : place + len(row) - width + 1]
    joined = delimiter.join(pieces)
    if ends_as_image(pieces[0]):
        return "?" in pieces[0] and bool(pieces[-1]) and place == width - 1 and bool(is_url(joined))
    if ends_as_image(joined):
        return " " not in pieces[0] if is_url(pieces[-1]) else True
    return place == width - 1 and bool(pieces[-1]) and bool(is_url(joined))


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
    titles = seen[:1] if stems and seen and _is_id_heading(seen[0]) else titles
    items = itertools.islice(_items(lines), len(titles), None)
    if not numbered:
        return pa.table({"path": pa.array(items, pa.string())})
    pairs = (match.groups() if (match := _numbered_path(item)) else (item, None) for item in items)
    return to_table(pairs, pa.schema({"path": pa.string(), "label": pa.string()}))


def _items(lines: Iterable[str]) -> Iterator[str]:
    return (item for line in lines if (item := unquoted(line)) and not item.startswith("#"))
