"""Tables with a column of 0 and 1 for each class."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.codes import some
from shardmill.sources.tables.columns import PROBLEM, as_floats, label_columns, lists_of, plain_name, texts

_WORDS = pa.array(["false", "true", "no", "yes"])
_PEEKED_ROWS = 64


def class_columns(table: pa.Table, roles: dict[str, str], wanted: list[str] | None, where: str) -> list[str]:
    """Those that the recipe names; else all the other columns, or those that mark one class in each row."""
    free = [name for name in table.column_names if name != PROBLEM and name not in roles.values()]
    table = table.filter(table[PROBLEM].is_null()) if PROBLEM in table.column_names and free else table
    if wanted:
        by_plain = {plain_name(name): name for name in free}
        chosen = [name if name in free else by_plain.get(plain_name(name), "") for name in wanted]
        for given, name in zip(wanted, chosen, strict=True):
            if not name or not _is_class(table[name]):
                raise InputError(
                    f"{where} has no column {given!r} of 0 and 1 (it has {some(free, 12)}); correct "
                    "columns.classes."
                )
        return chosen
    if "label" in roles:
        return []
    likely = (name for name in free if _is_class(table[name].slice(0, _PEEKED_ROWS)))
    marks = {name: _marks(table[name]) for name in likely}
    if len(marks) < 2:
        return []
    counts = np.sum(list(marks.values()), axis=0)
    if not _are_few(np.isnan(counts)) or not (counts := counts[~np.isnan(counts)]).any():
        return []
    return list(marks) if (len(marks) == len(free) and "caption" not in roles) or (counts == 1).all() else []


def marked_labels(table: pa.Table, classes: list[str]) -> dict[str, pa.Array]:
    """Each row's classes, or its `reason` if a cell is no mark."""
    marks = np.stack([_marks(table[name]) for name in classes], axis=1)
    rows, places = np.nonzero(marks == 1)
    columns = label_columns(lists_of(pa.array(classes).take(places), rows, len(table)))
    if not (np.diff(rows) == 0).any():
        del columns["labels"]
    return columns | {"reason": pc.if_else(np.isnan(marks).any(axis=1), "a class's cell is not 0 or 1", None)}


def _marks(column: pa.ChunkedArray) -> np.ndarray:
    """1 for yes, 0 for no or a blank, and NaN for anything else. CelebA writes -1 for no."""
    cells = pc.ascii_lower(texts(column)).fill_null("0")
    words = pc.index_in(cells, _WORDS)
    values = np.where(words.is_valid(), np.asarray(words.fill_null(0)) % 2, as_floats(cells))
    return np.where(np.isin(values, (-1, 0, 1)), values == 1, np.nan)


def _is_class(column: pa.ChunkedArray) -> bool:
    plain = not (pa.types.is_nested(column.type) or "binary" in str(column.type))
    return plain and _are_few(np.isnan(_marks(column)))


def _are_few(odd: np.ndarray) -> bool:
    """A slip, or a row of totals, must not cost all the other rows their labels."""
    return bool(odd.sum() <= max(len(odd) > 3, len(odd) // 50))
