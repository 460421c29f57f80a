"""How many samples each class gives."""

import numpy as np


def even(sizes: np.ndarray, total: int) -> np.ndarray:
    """As evenly as the sizes allow: larger classes make up for what the smaller lack."""
    total = min(total, int(sizes.sum()))
    ascending = np.sort(sizes)
    # The level if every class before this one were taken whole.
    levels = (total - (ascending.cumsum() - ascending)) // np.arange(len(sizes), 0, -1)
    quotas = np.minimum(sizes, levels.max(initial=0))
    # The odd ones go by order. By size, one more sample in a class could change two others.
    quotas[np.flatnonzero(quotas < sizes)[: total - quotas.sum()]] += 1
    return quotas


def proportional(sizes: np.ndarray, total: int) -> np.ndarray:
    """By largest remainder. No class vanishes while there is a sample for each."""
    quotas, remainders = np.divmod(sizes.astype(np.int64) * total, max(1, sizes.sum()))
    lost = (quotas == 0) & (sizes > 0)
    quotas[np.lexsort((-remainders, ~lost))[: total - quotas.sum()]] += 1
    if total >= np.count_nonzero(sizes):
        for empty in np.flatnonzero((quotas == 0) & (sizes > 0)):
            quotas[np.where(quotas > 1, quotas - sizes * total / sizes.sum(), -np.inf).argmax()] -= 1
            quotas[empty] = 1
    return quotas
