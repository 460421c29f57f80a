"""Values from users' JSON and tables, as Arrow columns."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.sources.files.entries import each
from shardmill.sources.limits import Blanks, check_columns
from shardmill.store import files

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ESCAPES = re.compile(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)")
_MAX_DEPTH = 16
_MAX_NESTED_FIELDS = 128
# Python's own NaN and Infinity are no JSON, and stand for a blank.
decode_json = json.JSONDecoder(strict=False, parse_constant=lambda _: None).decode


def json_text(data: bytes) -> str:
    """JSON as text. Half an emoji, which cut-off captions often end in, becomes the replacement mark."""
    text = files.to_text(data)
    if not _ESCAPED_SURROGATE.search(text):
        return text
    return _ESCAPES.sub(lambda match: r"\ufffd" if match[1] else match[0], text)


def parse_json(data: bytes, name: str) -> Any:
    try:
        return decode_json(json_text(data))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}); fix it, or export it again.") from error


def whole_number(value: object) -> int | None:
    """An integer, also when it is spelled 7.0 or "7"."""
    if isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,18}\s*", value):
        return int(value)
    if isinstance(value, int | float) and abs(value) < 2**63 and value == int(value):
        return int(value)
    return None


def numbers(values: object) -> list[float] | None:
    """A list of numbers so small that their products are finite, or None for anything else."""
    try:
        found = list(map(float, values)) if isinstance(values, list) else None
    except (TypeError, ValueError, OverflowError):
        return None
    return found if found is not None and sum(map(abs, found)) < 1e18 else None


def as_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def is_regular(values: list[Any]) -> bool:
    """Whether JSON values fit a column. Arrow gives each row every nested field that any row has."""
    return _nested_fields(values, _MAX_DEPTH) <= _MAX_NESTED_FIELDS


def _nested_fields(values: list[Any], depth: int) -> float:
    if {dict, list}.isdisjoint(map(type, values)):
        return 1
    fields: dict[str | None, list[Any]] = defaultdict(list)
    for value in values:
        if isinstance(value, list):
            fields[None] += value
        elif isinstance(value, dict):
            for name, inner in value.items():
                fields[name].append(inner)
    if not (depth and 0 < len(fields) <= _MAX_NESTED_FIELDS):  # Parquet has no struct without a field
        return math.inf
    return sum(_nested_fields(inner, depth - 1) for inner in fields.values())


def column_of(values: list[Any]) -> pa.Array:
    """JSON values in their common type or, when they have none, as text."""
    if is_regular(values):
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.array(values)
    return pa.array(map(as_text, values), pa.string())


def records_table(records: Iterable[dict[str, Any]], name: str) -> pa.Table:
    """A column for every field that any record has."""
    columns: dict[str, list[Any]] = defaultdict(list)
    blanks, count = Blanks(name), 0

    def fill(column: list[Any], length: int) -> list[Any]:
        check_columns(name, len(columns))
        blanks.add(length - len(column), count)
        column += [None] * (length - len(column))
        return column

    for record in records:
        for field, value in record.items():
            if len(column := columns[field]) < count:
                fill(column, count)
            column.append(value)
        count += 1
    return pa.table({field: column_of(fill(values, count)) for field, values in columns.items()})


def stack(tables: list[pa.Table]) -> pa.Table:
    """The rows of all the tables. A column that they give unlike types becomes text."""
    tables = list(tables)
    kinds = defaultdict(set)
    for table in tables:
        for field in table.schema:
            kinds[field.name].add(field.type)
    for name in (name for name in kinds if len(kinds[name]) > 1):
        holders = [place for place, table in enumerate(tables) if name in table.column_names]
        try:
            pa.concat_tables(
                [tables[place].select([name]) for place in holders], promote_options="permissive"
            )
        except pa.ArrowException:
            for place in holders:
                table = tables[place]
                texts = pa.array(map(as_text, each(table[name])), pa.string())
                tables[place] = table.set_column(table.column_names.index(name), name, texts)
    return pa.concat_tables(tables, promote_options="permissive")


def rewrite(column: pa.Array | pa.ChunkedArray, pattern: str, rule: Callable[[str], str | None]) -> pa.Array:
    """Apply a rule to the few texts that match a pattern."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    chosen = pc.match_substring_regex(column, pattern).fill_null(False)
    if not chosen.true_count:
        return column
    return pc.replace_with_mask(column, chosen, pa.array(map(rule, each(column.filter(chosen))), column.type))


def renamed(
    column: pa.Array | pa.ChunkedArray, rule: Callable[[str], str | None]
) -> pa.Array | pa.ChunkedArray:
    """Apply a rule to each distinct text."""
    values = pc.unique(column).drop_null()
    return pa.array(map(rule, values.to_pylist()), pa.string()).take(pc.index_in(column, values))


def redacted(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Texts without the passwords and signatures of any URLs in them."""
    return rewrite(column, files.HAS_SECRET, files.redact)
