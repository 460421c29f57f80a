"""Codes for `shortlists`: base rows in groups of like length, and the way from their keys back to distances.

With D the distance between two codes and e the base row's error, (D − e)² ≥ (1 − t) · (D² − e² / t) for any
t in (0, 1), unless D < e and the right side is negative. So a group's offset is its least norm − e² / t,
and a key plus the query's norm bounds D² − e² / t from below.
"""

import math
from dataclasses import dataclass

import numpy as np

from shardmill.knn.candidates import Lists, list_room
from shardmill.knn.codes import Codes, Screen
from shardmill.knn.job import Frame, SearchJob
from shardmill.knn.points import Points
from shardmill.samples.blocks import row_blocks

# Each divides `ROW_MULTIPLE`.
GROUP_SIZES = (4, 8, 16, 32)
# Several times what a few float32 operations round by.
_ROUNDING = 2.0**-20
# The low bits of a float32, which TF32 lacks.
_BEYOND_TF32 = 0x1FFF


def encode(
    screen: Screen, points: Points, rows: np.ndarray, frame: Frame, least_scales: np.ndarray | None = None
) -> Codes:
    """Float codes are rounded to TF32, so their product is as good whether or not the program allows it."""
    codes = screen.encode(points, rows, frame, threads=True, least_scales=least_scales)
    if screen.packing is None:
        for block in row_blocks(len(rows), screen.width):
            exact, bits = codes.values[block].astype(np.float64), codes.values[block].view(np.uint32)
            bits += _BEYOND_TF32 // 2
            bits &= ~np.uint32(_BEYOND_TF32)
            rounded = codes.values[block].astype(np.float64)
            # Tensor cores truncate their sums, which may cost more than rounding them.
            codes.norms[block] = np.einsum("ij,ij->i", rounded, rounded) * (1 - 1.5 * screen.shrink)
            codes.errors[block] += np.linalg.norm(exact - rounded, axis=1)
            codes.errors[block] *= 1 + _ROUNDING
    return codes


@dataclass(frozen=True)
class Groups:
    """The job's base rows in a new order, and their codes. `lifts` is each row's norm less its offset."""

    rows: np.ndarray
    codes: Codes
    offsets: np.ndarray
    lifts: np.ndarray
    t: float

    @classmethod
    def of(cls, job: SearchJob, screen: Screen, frame: Frame) -> "Groups":
        count, size = len(job.base_rows), group_size(len(job.base_rows), job.k)
        scales, norms = screen.encode(job.base, job.base_rows, frame, threads=True)[1:3]
        order = np.argsort(norms)  # The padding's NaN stays last.
        np.random.default_rng(0).shuffle(order.reshape(-1, size)[: count // size])
        shared = np.where(np.isnan(norms), 0, scales)[order].reshape(-1, size).max(axis=1).repeat(size)
        rows = job.base_rows[order[:count]]
        codes = encode(screen, job.base, rows, frame, shared[:count])
        if screen.packing:
            # Each row's own scale is within a rounding of this, which the norms' shrinking covers.
            codes = codes._replace(scales=shared)

        # The bound is tight where D is e / t: for int8 at half a row's length, and for floats at a tenth.
        t = 2.0**-6 if screen.packing else 2.0**-9
        norms = codes.norms.astype(np.float64)
        least = np.fmin.reduce((norms - np.square(codes.errors, dtype=np.float64) / t).reshape(-1, size), 1)
        offsets = np.nan_to_num(least - _ROUNDING * np.abs(least), nan=np.inf)
        lifts = np.nan_to_num(norms - least.repeat(size), nan=np.inf)
        return cls(rows, codes, offsets.astype(np.float32), lifts.astype(np.float32), t)

    def lists(self, queries: Codes, keys: np.ndarray, positions: np.ndarray, beyond: np.ndarray) -> Lists:
        """Closed lists from the shortlists of the first queries."""
        count, length = keys.shape
        norms, errors = queries.norms[:count], queries.errors[:count]
        estimates = np.sqrt(np.maximum(keys + self.lifts[positions] + norms[:, None], 0))
        reach = np.sqrt((1 - self.t) * np.maximum(beyond.astype(np.float64) + norms, 0))
        lists = Lists.empty(np.zeros(count), list_room(count, length))
        lists.radii[:count] = reach * (1 - _ROUNDING) - errors
        # Sorting puts the padding, which is infinitely far, last.
        lists.entries[:count] = np.sort(estimates.view(np.int32).astype(np.int64) << 32 | positions)
        lists.counts[:count] = np.isfinite(estimates).sum(axis=1)
        return lists


def group_size(count: int, k: int) -> int:
    """Small groups have many keys, and large ones cost more to open."""
    best = math.sqrt(count / (4 * k + 48))
    return min(GROUP_SIZES, key=lambda size: abs(math.log(size / best)))
