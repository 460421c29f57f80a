"""The plain tiled search, in NumPy: for small inputs, and for the rows that no faster screen can prove."""

import functools

import numpy as np

from shardmill.cores import core_count
from shardmill.knn.job import Frame, Progress, SearchJob
from shardmill.knn.points import Measure, Points
from shardmill.samples.blocks import blocks
from shardmill.threads import thread_map

QUERY_TILE = 512
BASE_TILE = 4096
_TILE_VALUES = 1 << 23
# Each holds a tile, and takes Python's lock between NumPy's steps.
_MOST_THREADS = 4
# Clipping never moves two points apart, so it keeps a lower bound valid and its squares finite.
_CLIP = 2.0**400
_UNDERFLOW = 2.0**-280


def improve(job: SearchJob, measure: Measure, progress: Progress) -> None:
    """Finish `job`: bound each pair from below in float64, and measure those that the bound leaves open."""
    frame = Frame.around(job.base, job.base_rows)
    most = max(1, _TILE_VALUES // job.base.width)
    tiles = blocks(len(job.query_rows), min(QUERY_TILE, most))
    threads = max(1, min(core_count(), _MOST_THREADS, len(tiles)))
    for columns in blocks(len(job.base_rows), min(BASE_TILE, most)):
        base, norms = _framed(job.base, job.base_rows[columns], frame)
        search = functools.partial(_search_tile, job.among(columns), base, norms, frame, measure)
        for stop in thread_map(search, tiles, threads) if threads > 1 else map(search, tiles):
            progress((columns.start + len(base) * stop / len(job.query_rows)) / len(job.base_rows))


def _search_tile(
    job: SearchJob, base: np.ndarray, base_norms: np.ndarray, frame: Frame, measure: Measure, rows: slice
) -> int:
    tile = job.asking(rows)
    queries, query_norms = _framed(job.queries, tile.query_rows, frame)
    bounds = (-2 * queries) @ base.T
    bounds += query_norms[:, None]
    bounds += base_norms
    _settle(tile, bounds, frame.scale, measure)
    return rows.stop


def _framed(points: Points, rows: np.ndarray, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """The rows in `frame`, and their squared norms less all that rounding could add to a bound."""
    values = points.take(rows)
    with np.errstate(over="ignore"):
        values -= frame.center
        values *= frame.scale
    values.clip(-_CLIP, _CLIP, out=values)
    slack = 4 * (points.width + 16) * np.finfo(np.float64).eps
    return values, np.einsum("ij,ij->i", values, values) * (1 - slack) - _UNDERFLOW


def _settle(tile: SearchJob, bounds: np.ndarray, scale: float, measure: Measure) -> None:
    def within_reach() -> np.ndarray:
        with np.errstate(over="ignore"):
            return bounds <= np.square(tile.radii(scale))[:, None]

    pending = within_reach()
    first = tile.k + tile.skip_self
    if np.count_nonzero(pending) > 2 * first * len(bounds):
        # The most promising pairs go first, since their distances rule out most of the others.
        best = np.zeros_like(pending)
        np.put_along_axis(best, np.argpartition(bounds, first, axis=1)[:, :first], True, axis=1)
        _take_in(tile, best, measure)
        pending = within_reach() & ~best
    _take_in(tile, pending, measure)


def _take_in(tile: SearchJob, pairs: np.ndarray, measure: Measure) -> None:
    asker, column = np.divmod(np.flatnonzero(pairs), pairs.shape[1])
    query_rows, indices, slots = tile.query_rows[asker], tile.base_rows[column], tile.slots[asker]
    distances = measure(tile.queries, query_rows, tile.base, indices)
    last = tile.found.distances[slots, -1]
    nearer = (distances < last) | ((distances == last) & (indices < tile.found.indices[slots, -1]))
    if tile.skip_self:
        nearer &= indices != query_rows
    if nearer.any():
        _merge(tile, asker[nearer], indices[nearer], distances[nearer])


def _merge(tile: SearchJob, asker: np.ndarray, indices: np.ndarray, distances: np.ndarray) -> None:
    askers, starts, line, counts = np.unique(
        asker, return_index=True, return_inverse=True, return_counts=True
    )
    slots, k = tile.slots[askers], tile.k
    room = ((0, 0), (0, counts.max()))
    all_indices = np.pad(tile.found.indices[slots], room, constant_values=-1)
    all_distances = np.pad(tile.found.distances[slots], room, constant_values=np.inf)
    place = k + np.arange(len(asker)) - starts[line]
    all_indices[line, place], all_distances[line, place] = indices, distances

    order = np.lexsort((all_indices, all_distances))
    ranked = np.take_along_axis(all_indices, order, axis=1)
    repeated = (np.diff(ranked, axis=1, prepend=-1) == 0) & (ranked >= 0)
    order = np.take_along_axis(order, np.argsort(repeated, axis=1, kind="stable")[:, :k], axis=1)
    tile.found.indices[slots] = np.take_along_axis(all_indices, order, axis=1)
    tile.found.distances[slots] = np.take_along_axis(all_distances, order, axis=1)
