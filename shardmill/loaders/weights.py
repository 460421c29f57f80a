"""How often each sample should come, from the ways in which users say it."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardmill.errors import InputError
from shardmill.loaders.catalog import Catalog
from shardmill.samples.cells import holds_numbers, is_text, to_numbers

Weights = str | Mapping[str, float] | Sequence[float] | np.ndarray


def row_weights(catalog: Catalog, weights: Weights) -> np.ndarray:
    values: Sequence[float] | np.ndarray
    classes = catalog.version.classes
    if isinstance(weights, str) and weights == "balanced":
        # Unlabelled samples count as one more class.
        values = 1 / np.bincount(catalog.labels + 1)[catalog.labels + 1]
    elif isinstance(weights, str):
        if weights not in catalog.samples.column_names:
            raise InputError(f"weights is {weights!r}; give 'balanced', or a column of samples.parquet.")
        column = catalog.samples[weights]
        values = (
            to_numbers(column, weights) if is_text(column.type) and holds_numbers(column) else column
        ).to_numpy()
    elif isinstance(weights, Mapping):
        if unknown := [name for name in weights if name not in classes]:
            raise InputError(
                f"weights names {unknown[0]!r}, which is not a class; see the loader's `classes`."
            )
        values = np.array([*(weights.get(name, 1) for name in classes), 1])[catalog.labels]
    else:
        values = weights
    try:
        numbers = np.asarray(values, np.float64)
    except (ValueError, TypeError) as error:
        raise InputError(f"weights must be numbers ({error}).") from error
    if numbers.shape != (len(catalog),):
        raise InputError(
            f"weights has shape {numbers.shape}; give one for each of the {len(catalog)} samples."
        )
    if not (np.isfinite(numbers).all() and numbers.min() >= 0 and numbers.any()):
        raise InputError(
            "weights has a missing or negative value, or only zeros; give each sample 0 or more."
        )
    if numbers.max() > np.finfo(np.float64).max / len(numbers):
        raise InputError("weights has values too large to add up; scale them down.")
    return numbers
