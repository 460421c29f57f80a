"""Tables with a column of 0 and 1 for each class."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.codes import some
from shardmill.sources.tables.columns import PROBLEM, label_columns, lists_of, plain_name, texts

_YES = pa.array(["1", "1.0", "1,0", "1.00", "true", "yes", "x"])
# CelebA writes -1 for no.
_NO = pa.array(["0", "0.0", "0,0", "0.00", "false", "no", "-1", "-1.0"])
_PEEKED_ROWS = 64


def class_columns(table: pa.Table, roles: dict[str, str], wanted: list[str] | None, where: str) -> list[str]:
    """Those that the recipe names; else all the other columns, or those that mark one class in each row."""
    free = [name for name in table.column_names if name != PROBLEM and name not in roles.values()]
    table = table.filter(table[PROBLEM].is_null()) if PROBLEM in table.column_names and free else table
    if wanted:
        by_plain = {plain_name(name): name for name in free}
        chosen = [name if name in free else by_plain.get(plain_name(name), "") for name in wanted]
        for given, name in zip(wanted, chosen, strict=True):
            if not name or _marks(table[name]) is None:
                raise InputError(
                    f"{where} has no column {given!r} of 0 and 1 (it has {some(free, 12)}); correct "
                    "columns.classes."
                )
        return chosen
    if "label" in roles:
        return []
    likely = (name for name in free if _marks(table[name].slice(0, _PEEKED_ROWS)) is not None)
    marks = {name: found for name in likely if (found := _marks(table[name])) is not None}
    if len(marks) < 2 or not (counts := np.sum(list(marks.values()), axis=0)).any():
        return []
    return list(marks) if (len(marks) == len(free) and "caption" not in roles) or (counts == 1).all() else []


def marked_labels(table: pa.Table, classes: list[str]) -> dict[str, pa.Array]:
    rows, places = np.nonzero(np.stack([_are(table[name], _YES) for name in classes], axis=1))
    columns = label_columns(lists_of(pa.array(classes).take(places), rows, len(table)))
    return columns if (np.diff(rows) == 0).any() else {"label": columns["label"]}


def _are(column: pa.ChunkedArray, words: pa.Array) -> np.ndarray:
    return np.asarray(pc.is_in(pc.ascii_lower(texts(column)), words))


def _marks(column: pa.ChunkedArray) -> np.ndarray | None:
    """Which rows say yes, if the column holds nothing but yes, no and blanks."""
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        return None
    yes, blank = _are(column, _YES), np.asarray(texts(column).is_null())
    return yes if (yes | blank | _are(column, _NO)).all() else None
