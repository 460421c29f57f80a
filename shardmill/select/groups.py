"""`select.balance_by`: a column's values, standing in for classes."""

import hashlib
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.recipe.select import Select
from shardmill.samples.cells import holds_numbers, is_text, to_numbers
from shardmill.samples.codes import Column, places, whole
from shardmill.select.classes import Classes
from shardmill.select.concepts import rarest_concepts
from shardmill.select.conditions import balanced_values

_RANGES = 10
# Numbers with fractions are scores, unless there are as few as of ratings in half stars.
_MOST_VALUES = 20


def groups_of(samples: pa.Table, rows: np.ndarray, options: Select) -> Classes:
    """The groups of these rows. A list puts its row in several, and a blank in none."""
    if options.balances_by("captions"):
        return _shuffled(rarest_concepts(samples["captions"].take(rows)), options.seed)
    values, item = whole(balanced_values(samples, rows, options)), np.arange(len(rows))
    if pa.types.is_struct(values.type):
        parts = [_names(part, options) for part in values.flatten()]
        values = pc.binary_join_element_wise(*parts, ", ", null_handling="replace")
    elif pa.types.is_nested(values.type) and not pa.types.is_map(values.type):
        values, item = pc.list_flatten(values), np.asarray(pc.list_parent_indices(values))
    values = _names(values, options)
    names = pc.unique(values).drop_null().to_pylist()
    return _shuffled(Classes.paired(names, len(rows), item, places(values, names)), options.seed)


def _shuffled(groups: Classes, seed: int) -> Classes:
    """By the seed and each name alone. With more groups than picks, only the first groups get one."""
    used = np.unique(groups.label).tolist()
    used.sort(key=lambda label: hashlib.blake2s(f"{seed} {groups.names[label]}".encode()).digest())
    place = np.full(len(groups.names), -1)
    place[used] = np.arange(len(used))
    names = [groups.names[label] for label in used]
    return Classes.paired(names, groups.items, groups.item, place[groups.label])


def _names(values: pa.Array, options: Select) -> Column:
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):
        raise InputError(f"select.balance_by holds {values.type}; name text, numbers or lists of them.")
    numbers = values
    if is_text(values.type) and holds_numbers(cells := pa.chunked_array([values])):
        numbers = whole(to_numbers(cells, options.balance_by or ""))
    if pa.types.is_floating(numbers.type) or pa.types.is_decimal(numbers.type):
        scores = numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)
        finite = scores[np.isfinite(scores)]
        if (finite % 1).any() and len(np.unique(finite)) > _MOST_VALUES:
            return _ranges(scores, finite)
    texts = pc.utf8_trim_whitespace(pc.utf8_normalize(values.cast(pa.string()), "NFKC"))
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _ranges(scores: np.ndarray, finite: np.ndarray) -> pa.Array:
    """Of equal width. The outermost take in the strays, which would otherwise leave the rest one range."""
    least, most = np.quantile(finite, [0.001, 0.999], method="nearest")
    edges = np.linspace(least, most, _RANGES + 1)
    names = pa.array(f"{low:.6g} to {high:.6g}" for low, high in pairwise(edges))
    return names.take(pa.array(np.searchsorted(edges[1:-1], scores, "right"), mask=np.isnan(scores)))
