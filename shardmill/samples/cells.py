"""Numbers and booleans in a text column. A CSV's cells stay text in the table, so 007 keeps its zeros."""

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError

_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_MISSING = r"(?i)^(|-|\?|na|#?n/a|nan|null|none)$"
_TRUE, _FALSE = r"(?i)^(t|true|y|yes|1)$", r"(?i)^(f|false|n|no|0)$"
_DECIMAL_COMMA = r"(?i)^[+-]?\d+,\d+(e[+-]?\d+)?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$"


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def holds_numbers(column: pa.ChunkedArray) -> bool:
    """Whether each cell of a text column is a number, a blank, or a mark for none such as N/A."""
    cells = _cells(column)
    return _all(pc.match_substring_regex(cells, _NUMBER))


def to_numbers(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """A text column as int64 or float64. A blank, or a word among numbers, is null."""
    cells = _cells(column)
    is_number = pc.match_substring_regex(cells, _NUMBER)
    others = cells.filter(pc.invert(is_number))
    # "5 kg" and "1,200" mean some number, and null would lose their rows without a word.
    unread = others.filter(pc.match_substring_regex(others, r"\d")) if pc.any(is_number).as_py() else others
    if len(unread):
        raise InputError(
            f"The column {name!r} is used as a number, but it holds {unread[0].as_py()[:80]!r}; "
            "write its numbers like 1200.5, or compare it with text in single quotes."
        )
    cells = pc.utf8_ltrim(pc.if_else(is_number, cells, None), "+")
    try:
        return cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return cells.cast(pa.float64())


def to_booleans(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    cells = _cells(column)
    true, false = (pc.match_substring_regex(cells, one) for one in (_TRUE, _FALSE))
    if len(unread := cells.filter(pc.invert(pc.or_(true, false)))):
        raise InputError(
            f"The column {name!r} is used as true or false, but it holds {unread[0].as_py()[:80]!r}; "
            "compare it with a value."
        )
    return true


def _cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Trimmed, null where missing, and without commas where the column shows what they stand for."""
    cells = pc.utf8_trim_whitespace(column.cast(pa.string()))
    cells = pc.if_else(pc.match_substring_regex(cells, _MISSING), None, cells)
    commas = cells.filter(pc.match_substring(cells, ","))
    decimal, thousands = (_all(pc.match_substring_regex(commas, one)) for one in (_DECIMAL_COMMA, _THOUSANDS))
    return cells if decimal == thousands else pc.replace_substring(cells, ",", "." if decimal else "")


def _all(mask: pa.ChunkedArray) -> bool:
    return bool(pc.all(mask, min_count=0).as_py())
