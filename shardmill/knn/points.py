"""The vectors under search, and the one definition of the distance between two of them.

Every path measures with the same float64 operations in the same order, so a distance has the same
bits whichever screen, back end or machine proposed the pair.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shardmill.errors import InputError
from shardmill.samples.blocks import row_blocks

METRICS = ("l2", "cosine")
# Squares are summed in this many interleaved lanes, which are then folded in halves.
LANES = 16
# A sum of squares that overflows, or falls below TINY_SUM, is taken again with its terms rescaled.
TINY_SUM = 2.0**-900
RESCALE = 2.0**600
_LONGEST = 1e300
_SHORTEST = 1e-300
_CACHED_VALUES = 1 << 16


@dataclass(frozen=True)
class Points:
    """Row i is the point `data[i] * weights[i]`: a unit vector under cosine, the row itself under L2."""

    data: np.ndarray
    weights: np.ndarray
    cosine: bool

    @property
    def width(self) -> int:
        return self.data.shape[1]

    def take(self, rows: np.ndarray) -> np.ndarray:
        values = self.data[rows].astype(np.float64, copy=False)
        if self.cosine:
            values *= self.weights[rows, None]
        return values


Measure = Callable[[Points, np.ndarray, Points, np.ndarray], np.ndarray]


def measure(left: Points, left_rows: np.ndarray, right: Points, right_rows: np.ndarray) -> np.ndarray:
    """The distance of each pair of rows."""
    distances = np.empty(len(left_rows))
    with np.errstate(all="ignore"):
        for block in row_blocks(len(left_rows), left.width, _CACHED_VALUES):
            gaps = left.take(left_rows[block])
            gaps -= right.take(right_rows[block])
            # For unit vectors, half the squared gap is 1 − cosine without its cancellation.
            distances[block] = _sum_squares(gaps) * 0.5 if left.cosine else _length(gaps)
    return distances


def _length(gaps: np.ndarray) -> np.ndarray:
    sums = _sum_squares(gaps)
    lengths = np.sqrt(sums)
    for rows, factor in ((sums < TINY_SUM, RESCALE), (sums == np.inf, 1 / RESCALE)):
        if rows.any():
            lengths[rows] = np.sqrt(_sum_squares(gaps[rows] * factor)) / factor
    return lengths


def _sum_squares(gaps: np.ndarray) -> np.ndarray:
    squares = np.multiply(gaps, gaps, order="C")
    rounds, rest = divmod(gaps.shape[1], LANES)
    # Along any axis but the last, NumPy adds in order, as the compiled kernel does.
    lanes = squares[:, : rounds * LANES].reshape(len(gaps), rounds, LANES).sum(axis=1)
    lanes[:, :rest] += squares[:, rounds * LANES :]
    while lanes.shape[1] > 1:
        half = lanes.shape[1] // 2
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes[:, 0]


def checked_points(data: np.ndarray, rows: np.ndarray, metric: str, name: str, measure: Measure) -> Points:
    """The points of `data`, of which only `rows` are checked and may be used."""
    if metric not in METRICS:
        raise InputError(f"The metric {metric!r} is unknown; use l2 or cosine.")
    weights = np.ones(len(data))
    origin = Points(np.zeros((1, data.shape[1])), np.ones(1), cosine=False)
    lengths = measure(origin, np.zeros_like(rows), Points(data, weights, cosine=False), rows)
    wild = rows[~(lengths <= _LONGEST)]
    finite = np.ones(len(wild), bool)
    for block in row_blocks(len(wild), data.shape[1]):
        finite[block] = np.isfinite(data[wild[block]]).all(axis=1)
    _refuse(wild[~finite], name, "NaN or infinity", "remove or repair them")
    _refuse(wild, name, f"a length above the limit of {_LONGEST}", "scale them down")
    if metric == "cosine":
        _refuse(
            rows[lengths < _SHORTEST], name, "a zero vector, which has no cosine,", "remove them or use l2"
        )
        weights[rows] = 1 / lengths
    return Points(data, weights, metric == "cosine")


def _refuse(rows: np.ndarray, name: str, fault: str, fix: str) -> None:
    if len(rows):
        listed = ", ".join(map(str, rows[:10])) + (f" and {len(rows) - 10:,} more" if len(rows) > 10 else "")
        raise InputError(f"{name} has {fault} in row{'s' * (len(rows) > 1)} {listed}; {fix}.")
