"""`select.where`, `by` and `balance_by`, which name the columns of samples.parquet."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.select import Select
from shardmill.samples import where
from shardmill.samples.cells import is_text, to_numbers
from shardmill.samples.schema import PUBLISHED, user_columns, with_whole_labels

# Balancing makes these, so no condition can read them.
_NOT_YET = ("repeat", "cluster")


def named_columns(samples: pa.Table, options: Select) -> dict[str, str]:
    """The table's name for each column that the options name, by its published name."""
    known = {name: name for name in PUBLISHED if name not in _NOT_YET}
    known |= {published: own for own, published in user_columns(samples).items()}
    names = []
    if options.where:
        where.check_columns(options.where, known)
        names += [name for condition in where.conditions(options.where) for name in condition.columns]
    if options.by:
        if not where.resolve(options.by, known):
            raise InputError(
                f"select.by names {options.by!r}, which the table lacks; its columns are {', '.join(known)}."
            )
        names.append(options.by)
    if options.balance_by and not options.balances_by("cluster"):
        with _in_balance_by():
            expression = _expression(options.balance_by, known)
            where.check_columns(expression, known)
            names += [name for part in where.conditions(expression) for name in part.columns]
    return {found: known[found] for name in names if (found := where.resolve(name, known))}


def _expression(text: str, columns: Iterable[str]) -> str:
    """A column's name needs no quotes, whatever it holds."""
    name = where.resolve(text.strip(), columns)
    return '"{}"'.format(name.replace('"', '""')) if name else text


@contextmanager
def _in_balance_by() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("`where`", "select.balance_by", 1)) from error


def balanced_values(samples: pa.Table, rows: np.ndarray, options: Select) -> pa.ChunkedArray:
    table = _view(samples, rows, options)
    with _in_balance_by():
        return where.values(table, _expression(options.balance_by or "", table.column_names))


def _view(samples: pa.Table, rows: np.ndarray, options: Select) -> pa.Table:
    names = {"id": "id"} | named_columns(samples, options)
    samples = with_whole_labels(samples) if "labels" in names else samples
    return samples.select(list(names.values())).rename_columns(list(names)).take(rows)


def unmet_conditions(
    samples: pa.Table, among: np.ndarray, options: Select
) -> Iterator[tuple[np.ndarray, str]]:
    """The rows that fail each part of `where`, and its text. A row fails one part at most."""
    if not options.where:
        return
    rows = np.flatnonzero(among)
    table, left = _view(samples, rows, options), np.ones(len(rows), bool)
    for condition in where.conditions(options.where):
        failing = left & ~where.matches(table, condition.text)
        left &= ~failing
        yield rows[failing], condition.text


def score_ranks(samples: pa.Table, rows: np.ndarray, options: Select) -> np.ndarray:
    """1 for the highest value of `by`, and the same for equal values. Null and NaN come last."""
    table = _view(samples, rows, options)
    name = where.resolve(options.by or "", table.column_names)
    values = table[name]
    values = values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values
    values = to_numbers(values, str(name)) if is_text(values.type) else values
    if pa.types.is_floating(values.type):
        values = values.cast(pa.float64())
        values = pc.if_else(pc.is_nan(values), None, values)
    if values.null_count == len(values):
        raise InputError(f"select.by is {name!r}, which no candidate has a value for; name another column.")
    if not (pa.types.is_primitive(values.type) or pa.types.is_decimal(values.type)):
        raise InputError(f"select.by is {name!r}, which holds {values.type}; name a column of numbers.")
    return np.asarray(pc.rank(values.combine_chunks(), "descending", tiebreaker="dense"))
