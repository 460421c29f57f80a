"""Values from users' JSON and tables, as Arrow columns."""

import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.sources.entries import each
from shardmill.store import files

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ESCAPES = re.compile(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)")
# The parts of S3's, Google's, CloudFront's and Azure's signed URLs.
_is_signing_part = re.compile(
    r"(?i)(x-(amz|goog)-[\w-]+|signature|expires|policy|key-pair-id|(awsaccesskey|googleaccess)id|sig|s[etvpr]|spr|sk\w+)="
).match
_MAX_DEPTH = 16


def json_text(data: bytes) -> str:
    """JSON as text. Half an emoji, which cut-off captions often end in, becomes the replacement mark."""
    text = files.to_text(data)
    if not _ESCAPED_SURROGATE.search(text):
        return text
    return _ESCAPES.sub(lambda match: r"\ufffd" if match[1] else match[0], text)


def parse_json(data: bytes, name: str) -> Any:
    try:
        return json.loads(json_text(data), strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}); mend it, or export it again.") from error


def whole_number(value: object) -> int | None:
    """An integer, also when it is spelled 7.0 or "7"."""
    if isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,18}\s*", value):
        return int(value)
    if isinstance(value, int | float) and abs(value) < 2**63 and value == int(value):
        return int(value)
    return None


def numbers(values: object) -> list[float] | None:
    """A list of finite numbers, or None for anything else."""
    try:
        found = list(map(float, values)) if isinstance(values, list) else None
    except (TypeError, ValueError, OverflowError):
        return None
    return found if found is not None and math.isfinite(sum(found)) else None


def as_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def column_of(values: list[Any]) -> pa.Array:
    """JSON values in their common type or, when they have none, as text."""
    try:
        column = pa.array(values)
        kind = str(column.type)
        if (
            "struct<>" not in kind
            and kind.count("list<") <= _MAX_DEPTH
            and kind.count("struct<") <= _MAX_DEPTH
        ):
            return column
    except (pa.ArrowException, OverflowError, TypeError):
        pass
    return pa.array(map(as_text, values), pa.string())


def records_table(records: Iterable[dict[str, Any]]) -> pa.Table:
    """A column for every field that any record has."""
    columns: dict[str, list[Any]] = {}
    count = 0
    for count, record in enumerate(records, 1):
        for name, value in record.items():
            column = columns.setdefault(name, [])
            column.extend([None] * (count - 1 - len(column)))
            column.append(value)
    return pa.table(
        {name: column_of(values + [None] * (count - len(values))) for name, values in columns.items()}
    )


def stack(tables: list[pa.Table]) -> pa.Table:
    """The rows of all the tables. A column that they give unlike types becomes text."""
    tables = list(tables)
    for name in {name for table in tables for name in table.column_names}:
        holders = [place for place, table in enumerate(tables) if name in table.column_names]
        if len({tables[place].schema.field(name).type for place in holders}) == 1:
            continue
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


def unsigned(url: str) -> str:
    """What names the file in a URL, without the secrets and dates that change each time it is signed."""
    start, _, query = files.redact(url).partition("?")
    if not re.search(r"(?i)(^|&)([\w-]*signature|sig)=", query):
        return files.redact(url)
    kept = "&".join(part for part in query.split("&") if not _is_signing_part(part))
    return f"{start}?{kept}" if kept else start


def redacted(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Texts without the passwords and signatures of any URLs in them."""
    return rewrite(
        column, r"(?i)://[^/?#\s]*@|://.*[?&][^=&]*(sig|token|secret|credential|password|key)", files.redact
    )
