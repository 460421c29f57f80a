"""How often each candidate of one split is written."""

import numpy as np

from shardmill.recipe.select import Select
from shardmill.samples.blocks import in_threads
from shardmill.samples.codes import members
from shardmill.select import quotas
from shardmill.select.classes import Classes
from shardmill.select.pool import Pool, Strategy


def balance(pool: Pool, classes: Classes, options: Select, choose: Strategy) -> np.ndarray:
    """A repeat count for each candidate. A picture with several classes counts toward its rarest."""
    if options.per_class and classes.several:
        return in_threads(
            lambda each: _rarest_first(pool, classes, each, options, choose), [options.per_class]
        )[0]
    stratum = classes.rarest()
    sizes = np.bincount(stratum, minlength=len(classes.names) + 1)
    # Samples without a label have a share like a class's, but are never repeated.
    room = sizes.copy()
    if options.short == "oversample":
        room[:-1][sizes[:-1] > 0] = options.per_class or options.total or 0
    if options.fraction:
        wanted = quotas.proportional(sizes, max(1, round(options.fraction * len(pool))))
    elif options.total:
        wanted = quotas.even(room, options.total)
    else:
        wanted = np.minimum(room, options.per_class or 0)

    # Of a million words, most are taken whole or not at all.
    repeat = (wanted == sizes)[stratum].astype(np.int32)
    chosen = (wanted > 0) & (wanted != sizes)
    open_items = np.flatnonzero(chosen[stratum])
    parts = members((chosen.cumsum() - 1)[stratum[open_items]], int(np.count_nonzero(chosen)))

    def fill(job: tuple[np.ndarray, int]) -> None:
        items, count = job
        repeat[items] = _take(pool[items], count, choose)

    in_threads(fill, zip((open_items[part] for part in parts), wanted[chosen].tolist(), strict=True))
    return repeat


def _take(pool: Pool, count: int, choose: Strategy) -> np.ndarray:
    """Repeat counts that sum to `count`. All are taken once before any is taken twice."""
    rounds, rest = divmod(count, max(1, len(pool)))
    repeat = np.full(len(pool), rounds, np.int32)
    if rest:
        repeat[np.searchsorted(pool.rows, choose(pool, rest))] += 1
    return repeat


def _rarest_first(pool: Pool, classes: Classes, each: int, options: Select, choose: Strategy) -> np.ndarray:
    """Pictures taken for a rare class also show common ones, which then need fewer of their own."""
    repeat = np.zeros(len(pool), np.int32)
    holders = classes.holders()
    for items in sorted(holders, key=len):
        free = items[repeat[items] == 0]
        repeat[free] = _take(pool[free], int(np.clip(each - repeat[items].sum(), 0, len(free))), choose)
        if options.short == "oversample" and len(items):
            repeat[items] += _take(pool[items], max(0, each - int(repeat[items].sum())), choose)
    bare = np.flatnonzero(classes.rarest() == len(holders))
    repeat[bare] = _take(pool[bare], min(each, len(bare)), choose)
    return repeat
