"""How two aligned RGB pictures differ, once a change of exposure is undone. Amounts are in levels of 255."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

# From RGB to the two colour differences, which JPEG keeps more coarsely than brightness.
_CHROMA = np.array([(-0.169, -0.331, 0.5), (0.5, -0.419, -0.081)], np.float32)
_SPOT_BLUR = 1.2
_TONE_SAMPLES = 10_000
_BLOCK = 8


class Texture(NamedTuple):
    """The mean squares and the mean product of one frequency band of two pictures, in each block."""

    first: np.ndarray
    second: np.ndarray
    product: np.ndarray

    @classmethod
    def of(cls, first: np.ndarray, second: np.ndarray) -> "Texture":
        return cls(*map(_block_means, (first * first, second * second, first * second)))

    def mean(self, blocks: np.ndarray) -> "Texture":
        return Texture(*(values[blocks].mean() for values in self))

    @property
    def correlation(self) -> float:
        return float(self.product / np.sqrt(self.first * self.second + 1e-12))

    @property
    def difference(self) -> float:
        return float(np.sqrt(max(self.first + self.second - 2 * self.product, 0)))

    @property
    def unshared(self) -> float:
        """What each of the two has at least, and the other lacks."""
        return float(np.sqrt(max(min(self.first, self.second) - self.product, 0)))


class Differences:
    """Each measure is taken when it is first asked for, since most pairs fail the first."""

    def __init__(self, first: np.ndarray, second: np.ndarray, *, reframed: bool = False) -> None:
        # JPEG lets the colour of padding bleed into the picture.
        self._rim = 2 if reframed and min(first.shape[:2]) >= 32 else 0
        # Clipping can't be undone, so the picture with less of it is the one to adjust.
        if _clipped(first) > _clipped(second):
            first, second = second, first
        curve, self.repainted = _tone_curve(first, second)
        self._pictures = cv2.LUT(first, curve), second.astype(np.float32)
        self._lumas = [cv2.cvtColor(one, cv2.COLOR_RGB2GRAY) for one in self._pictures]
        spots = np.abs(_blur(self._lumas[0] - self._lumas[1], _SPOT_BLUR))
        self._spots = cv2.dilate(spots, np.ones((_BLOCK, _BLOCK)), anchor=(0, 0))[::_BLOCK, ::_BLOCK]
        self.worst_spot = float(self._spots.max())

    @property
    def spots(self) -> np.ndarray:
        """For each pixel, the difference around it in the channel that differs most."""
        return np.abs(_blur(cv2.subtract(*self._pictures), _SPOT_BLUR)).max(axis=2)

    @cached_property
    def usual_spot(self) -> float:
        """The worst spot of a typical block with detail: what compression and resizing did to this pair."""
        return float(np.median(self._spots[self._detailed]))

    @property
    def detail(self) -> Texture:
        return self._grain.mean(self._detailed)

    @cached_property
    def grain(self) -> Texture:
        """In the flattest parts, the band in which a sensor's noise outlives compression and resizing."""
        return self._grain.mean(self._flat)

    @property
    def colour_spot(self) -> float:
        return float(np.abs(_blur(self._chroma, 0.7)).max())

    @property
    def colour_patch(self) -> float:
        return float(np.abs(_blur(self._chroma, 2.5)).max())

    @cached_property
    def _chroma(self) -> np.ndarray:
        size = np.maximum(np.array(self._lumas[0].shape[::-1]) // 4, 1).tolist()
        small = cv2.resize(cv2.subtract(*self._pictures), size, interpolation=cv2.INTER_AREA)
        return cv2.transform(small, _CHROMA)[self._rim : size[1] - self._rim, self._rim : size[0] - self._rim]

    @cached_property
    def _grain(self) -> Texture:
        smooth = [_blur(luma, 0.8) for luma in self._lumas]
        return Texture.of(*(one - _blur(one, 1.6) for one in smooth))

    @cached_property
    def _detailed(self) -> np.ndarray:
        energy = self._grain.first + self._grain.second
        return energy >= min(np.quantile(energy, 0.9), energy.max() / 10)

    @cached_property
    def _flat(self) -> np.ndarray:
        energy = self._grain.first + self._grain.second
        # Blown highlights and plain borders have no noise to share.
        noisy = np.minimum(self._grain.first, self._grain.second) > 0.01
        return noisy & (energy <= np.quantile(energy[noisy], 0.4)) if noisy.mean() > 0.1 else ~noisy


def _blur(levels: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(levels, (2 * round(2.5 * sigma) + 1,) * 2, sigma)


def _block_means(values: np.ndarray) -> np.ndarray:
    return cv2.blur(values, (_BLOCK, _BLOCK), anchor=(0, 0))[::_BLOCK, ::_BLOCK]


def _clipped(picture: np.ndarray) -> float:
    """Black counts for little: darkening adds to it, and loses nothing."""
    sample = picture[::3, ::3]
    return np.count_nonzero(sample > 250) + 0.02 * np.count_nonzero(sample == 0)


def _tone_curve(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, bool]:
    """A level of the target for each of the source, and whether that is more than an exposure could do.

    It is one smooth curve for all channels: with one each, or a free one, red would pass for blue.
    """
    step = max(1, round((source.size / 3 / _TONE_SAMPLES) ** 0.5))
    ours, theirs = (cv2.blur(one, (3, 3))[::step, ::step].ravel() for one in (source, target))
    joint = np.bincount(ours.astype(np.intp) * 256 + theirs.astype(np.intp), minlength=1 << 16).reshape(
        256, 256
    )
    counts, levels = joint.sum(1), np.arange(256)
    medians = (joint.cumsum(1) < counts[:, None] / 2).sum(1)
    weight = counts**0.25
    curve = min(_fitted_curves(medians, weight), key=lambda curve: weight @ np.abs(curve - medians))

    moved = np.abs(curve - levels)
    spread, new_spread = (np.sqrt(np.cov(values, aweights=counts, ddof=0)) + 1 for values in (levels, curve))
    # An object that changes its shade on a ground that doesn't is another object. Black never changes.
    ground = (np.convolve(counts, np.ones(7), "same") > 0.25 * counts.sum()) & (levels > 24) & (counts > 0)
    changed = (
        counts[moved > 12].sum() > 0.02 * counts.sum() or counts[moved > 24].sum() > 0.002 * counts.sum()
    )
    repainted = changed and (moved[ground] < 3).any()
    return curve.astype(np.float32), bool(
        repainted or curve[0] > curve[-1] or not 0.4 < new_spread / spread < 2.5
    )


def _fitted_curves(medians: np.ndarray, weight: np.ndarray) -> Iterator[np.ndarray]:
    """No change, a change of brightness and contrast, and one of gamma."""
    levels = np.arange(256.0)
    yield levels
    unclipped = weight * (medians > 8) * (medians < 240)
    if np.count_nonzero(unclipped[1:]) > 2:
        line = np.polyfit(levels, medians, 1, w=unclipped)
        # Compression noise is clipped at black and white, which pulls the levels near them inward.
        line = np.polyfit(levels, medians, 1, w=unclipped / (1 + np.abs(np.polyval(line, levels) - medians)))
        yield np.polyval(line, levels).clip(0, 255)
        power, gain = np.polyfit(
            np.log(levels[1:]), np.log(medians[1:].clip(1)), 1, w=(unclipped * medians)[1:]
        )
        if 0.3 < power < 3:
            yield (np.exp(gain) * levels**power).clip(0, 255)
