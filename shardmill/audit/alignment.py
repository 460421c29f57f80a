"""How well two grey thumbnails agree, once one is shifted, stretched or mirrored onto the other.

A warp treats the two axes apart, so it is a matrix on each side of the picture, and a batch of pairs is a few
matrix products. A coarse search over many warps finds the start, and Gauss-Newton steps refine it.
Every product is of one pair's matrices, so a result has the same bits in any batch, and can be remembered.
"""

import functools
from typing import NamedTuple

import numpy as np

_COARSE = 14
# Along each axis: the second picture's scale, and its shift in picture widths.
_SCALES = 1.18 ** np.arange(-2, 3)
_SHIFTS = np.arange(-2, 3) / _COARSE
_STEPS = 3
# Below this, a coarse match is not worth refining.
_PROMISING = 0.62
# What mirroring adds to an edit.
_MIRRORING = 0.6
_SUBPIXELS = 32


# A record for each pair.
AGREEMENT = np.dtype(
    [
        ("correlation", np.float32),  # of the fine detail, where the two overlap
        ("richness", np.float32),  # the share of the picture that has detail to compare
        ("edit", np.float32),  # how far the warp is from none, in picture widths
        ("mismatch", np.float32),  # the difference in the worst spot: about 2 for unrelated detail
    ]
)


def agreement(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare two stacks of square uint8 pictures, pair by pair."""
    fixed, moving = first.astype(np.float32), second.astype(np.float32)
    warp, mirrored, promise = _coarse_search(fixed, moving)
    found = np.zeros(len(fixed), AGREEMENT)
    # The best of so many warps always looks fair, and a third of it is what holds in the fine detail.
    found["correlation"], found["mismatch"] = promise / 3, 2
    chosen = np.flatnonzero(promise > _PROMISING)
    if len(chosen):
        moving[mirrored] = moving[mirrored, :, ::-1]
        fixed, moving, side = fixed[chosen], moving[chosen], fixed.shape[1]
        warp[chosen] = _refine(fixed, moving, warp[chosen])
        warped, overlap = _apply(moving, warp[chosen])
        # The slight blur hides what resampling and compression do to single pixels.
        ours, theirs = (
            _even(_detail(_filter(one, _blur(side, 0.6)), 1.2)) * overlap for one in (fixed, warped)
        )
        energies = np.stack([_dot(ours, ours), _dot(theirs, theirs)])
        found["correlation"][chosen] = _dot(ours, theirs) / np.sqrt(energies.prod(0) + 1e-6)
        found["richness"][chosen] = energies.min(0) / side**2
        found["mismatch"][chosen] = _filter(np.square(ours - theirs), _blur(side, 2.5)).max((1, 2))
    found["edit"] = (
        np.abs(warp[:, :, 0] - 1).sum(1) / 2 + np.abs(warp[:, :, 1]).sum(1) + _MIRRORING * mirrored
    )
    return found


@functools.cache
def _blur(side: int, sigma: float, rows: int | None = None) -> np.ndarray:
    """The matrix that blurs along one axis, and resamples to `rows`."""
    centres = (np.arange(rows or side) + 0.5) * side / (rows or side) - 0.5
    weights = np.exp(-0.5 * np.minimum(((centres[:, None] - np.arange(side)) / sigma) ** 2, 40))
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _filter(pictures: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return matrix @ (pictures @ np.ascontiguousarray(matrix.T))


def _detail(pictures: np.ndarray, sigma: float) -> np.ndarray:
    return pictures - _filter(pictures, _blur(pictures.shape[1], sigma))


def _even(detail: np.ndarray) -> np.ndarray:
    """Give every region with any detail about the same say, so that no watermark or outline has it all."""
    energy = _filter(detail * detail, _blur(detail.shape[1], 2.0))
    energy += 0.2 * energy.mean((1, 2), keepdims=True) + 1
    return detail / np.sqrt(energy)


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.vecdot(first.reshape(len(first), -1), second.reshape(len(second), -1))


@functools.cache
def _taps(side: int) -> np.ndarray:
    """Cubic interpolation weights at each fraction of a pixel."""
    positions = np.arange((side - 1) * _SUBPIXELS + 1) / _SUBPIXELS
    away = np.abs(positions[:, None] - np.arange(side))
    near, far = (1.5 * away - 2.5) * away**2 + 1, ((2.5 - 0.5 * away) * away - 4) * away + 2
    weights = np.where(away < 1, near, np.where(away < 2, far, 0))
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _grid(side: int) -> np.ndarray:
    return ((np.arange(side) + 0.5) / side - 0.5).astype(np.float32)


def _sampling(warp: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """For each (scale, shift): the matrix that resamples an axis, and which of its pixels fall inside."""
    positions = (warp[..., :1] * _grid(side) + warp[..., 1:] + 0.5) * side - 0.5
    inside = np.clip(np.minimum(positions, side - 1 - positions) + 1, 0, 1).astype(np.float32)
    places = np.rint(np.clip(positions, 0, side - 1) * _SUBPIXELS).astype(np.intp)
    return _taps(side).take(places, 0), inside


def _apply(pictures: np.ndarray, warp: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    matrices, inside = _sampling(warp, pictures.shape[1])
    warped = matrices[:, 0] @ pictures @ matrices[:, 1].transpose(0, 2, 1)
    return warped, inside[:, 0, :, None] * inside[:, 1, None, :]


class _Bank(NamedTuple):
    warps: np.ndarray
    down: np.ndarray
    across: np.ndarray
    weight: np.ndarray


@functools.cache
def _bank() -> _Bank:
    warps = np.array([(scale, shift * scale**0.5) for scale in _SCALES for shift in _SHIFTS], np.float32)
    matrices, inside = _sampling(warps, _COARSE)
    matrices *= inside[:, :, None]
    across = np.concatenate([matrices, matrices[:, :, ::-1]])
    # Evened detail has much the same energy everywhere, so the overlap's area stands in for its norm.
    # The power below one lets the larger overlap win a tie.
    share = inside.mean(1) ** 0.75
    weight = 1 / np.outer(share, np.tile(share, 2))
    weight[:, len(warps) :] *= 0.95
    return _Bank(
        warps,
        matrices.transpose(1, 0, 2).reshape(-1, _COARSE),
        across.reshape(len(across), -1).T.copy(),
        weight,
    )


def _coarse_search(fixed: np.ndarray, moving: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    count, side, _ = fixed.shape
    shrink = _blur(side, 0.55 * side / _COARSE, _COARSE)
    first, second = (_even(_detail(_filter(pictures, shrink), 1.5)) for pictures in (fixed, moving))
    bank = _bank()
    options = len(bank.warps)
    # <A, Y B X'> = <A' Y B, X>: one product for each Y serves every X.
    mixed = first.transpose(0, 2, 1) @ (bank.down @ second).reshape(count, _COARSE, -1)
    mixed = mixed.reshape(count, _COARSE, options, _COARSE).transpose(0, 2, 1, 3).reshape(count, options, -1)
    scores = (mixed @ bank.across).reshape(count, -1) * bank.weight.ravel()
    down, across = np.divmod(scores.argmax(1), 2 * options)
    mirrored = across >= options
    warp = np.stack([bank.warps[down], bank.warps[across % options]], 1)
    return warp, mirrored, scores.max(1) / np.sqrt(_dot(first, first) * _dot(second, second) + 1e-6)


def _refine(fixed: np.ndarray, moving: np.ndarray, warp: np.ndarray) -> np.ndarray:
    count, side, _ = fixed.shape
    smooth, grid = _blur(side, side / 40), _grid(side)
    target = _even(_detail(_filter(fixed, smooth), side / 16))
    moving = _even(_detail(_filter(moving, smooth), side / 16))
    down, across = np.gradient(target, 1 / side, axis=(1, 2))
    slopes = np.stack([down * grid[:, None], down, across * grid, across], 1).reshape(count, 4, -1)
    for _ in range(_STEPS):
        warped, overlap = _apply(moving, warp)
        weighted = slopes * overlap.reshape(count, 1, -1)
        curvature = weighted @ slopes.transpose(0, 2, 1) + np.eye(4, dtype=np.float32)
        step = np.linalg.solve(curvature, weighted @ (target - warped).reshape(count, -1, 1))
        step = np.clip(step.reshape(count, 2, 2), -0.1, 0.1)
        warp = warp + warp[:, :, :1] * step
    return warp
