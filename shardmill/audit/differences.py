"""How two aligned RGB pictures differ, once a change of exposure is undone. Amounts are in levels of 255."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from shardmill.audit.lazy import lazy
from shardmill.audit.previews import DETAILED

# From RGB to brightness and the two colour differences, which JPEG keeps more coarsely.
_YCC = np.array([(0.299, 0.587, 0.114), (-0.169, -0.331, 0.5), (0.5, -0.419, -0.081)], np.float32)
# What a copy may shift a whole area by, in each of those: levels, and multiples of the difference in detail.
_AREA_LEVELS, _AREA_PER_DETAIL = np.array([2.5, 3.5, 3.5]), np.array([2, 3, 3])
# This share of a picture is a ground.
_GROUND = 0.25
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
        step = max(1, round((first.size / 3 / _TONE_SAMPLES) ** 0.5))
        self._tones: np.ndarray = cv2.blur(first, (3, 3))[::step, ::step]
        theirs = cv2.blur(second, (3, 3))[::step, ::step]
        self._unadjusted, self._curve = first, _tone_curve(self._tones, theirs)
        self._pictures = cv2.LUT(first, self._curve), second.astype(np.float32)
        self._lumas = [cv2.cvtColor(one, cv2.COLOR_RGB2GRAY) for one in self._pictures]
        spots = np.abs(_blur(self._lumas[0] - self._lumas[1], _SPOT_BLUR))
        self._spots = cv2.dilate(spots, np.ones((_BLOCK, _BLOCK)), anchor=(0, 0))[::_BLOCK, ::_BLOCK]
        self.worst_spot = float(self._spots.max())

    @property
    def spots(self) -> np.ndarray:
        """For each pixel, the difference around it in the channel that differs most."""
        return np.abs(_blur(cv2.subtract(*self._pictures), _SPOT_BLUR)).max(axis=2)

    @lazy
    def usual_spot(self) -> float:
        """The worst spot of a typical block with detail: what compression and resizing did to this pair."""
        return float(np.median(self._spots[self._detailed]))

    @property
    def detail(self) -> Texture:
        return self._grain.mean(self._detailed)

    @lazy
    def grain(self) -> Texture:
        """In the flattest parts, the band in which a sensor's noise outlives compression and resizing."""
        return self._grain.mean(self._flat)

    @property
    def colour_spot(self) -> float:
        return float(np.abs(_blur(self._chroma, 0.7)).max())

    @property
    def colour_patch(self) -> float:
        return float(np.abs(_blur(self._chroma, 2.5)).max())

    @property
    def repainted(self) -> bool:
        """Whether a part has another tone or tint: one that the tone curve leaves, or one that it hides."""
        before, after = self._tones, self._curve[self._tones]
        if self._curve[0] > self._curve[-1] or not 0.4 < (after.std() + 1) / (before.std() + 1) < 2.5:
            return True
        if self._shifts_an_area(self._coarse):
            return True
        moved = _brightest(np.abs(after - before))
        tiny = min(self._unadjusted.shape[:2]) < DETAILED
        if not moved.any() or _shows_exposure(_brightest(before), moved, tiny=tiny):
            return False
        # Too small a thing to count as an area must change by more.
        return bool(np.mean(moved > 12) > 0.02 or np.mean(moved > 24) > 0.002) or self._shifts_an_area(
            _coarse_difference(self._unadjusted.astype(np.float32), self._pictures[1])
        )

    def _shifts_an_area(self, coarse: np.ndarray) -> bool:
        """Compression errs both ways, and at edges. Over some 20 px it keeps the tone and the tint."""
        typical, area = cv2.medianBlur(coarse, 5), np.ones((5, 5), np.uint8)
        shift = np.maximum(cv2.erode(typical, area), -cv2.dilate(typical, area))
        allowed = _AREA_LEVELS + _AREA_PER_DETAIL * self.detail.difference
        return any(shift[..., channel].max() > most for channel, most in enumerate(allowed))

    @lazy
    def _coarse(self) -> np.ndarray:
        return _coarse_difference(*self._pictures)

    @lazy
    def _chroma(self) -> np.ndarray:
        height, width, _ = self._coarse.shape
        return self._coarse[self._rim : height - self._rim, self._rim : width - self._rim, 1:].copy()

    @lazy
    def _grain(self) -> Texture:
        smooth = [_blur(luma, 0.8) for luma in self._lumas]
        return Texture.of(*(one - _blur(one, 1.6) for one in smooth))

    @lazy
    def _detailed(self) -> np.ndarray:
        energy = self._grain.first + self._grain.second
        return energy >= min(np.quantile(energy, 0.9), energy.max() / 10)

    @lazy
    def _flat(self) -> np.ndarray:
        energy = self._grain.first + self._grain.second
        # Blown highlights and plain borders have no noise to share.
        noisy = np.minimum(self._grain.first, self._grain.second) > 0.01
        return noisy & (energy <= np.quantile(energy[noisy], 0.4)) if noisy.mean() > 0.1 else ~noisy


def _blur(levels: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(levels, (2 * round(2.5 * sigma) + 1,) * 2, sigma)


def _block_means(values: np.ndarray) -> np.ndarray:
    return cv2.blur(values, (_BLOCK, _BLOCK), anchor=(0, 0))[::_BLOCK, ::_BLOCK]


def _coarse_difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """In brightness and the two colour differences, at a quarter of the size."""
    size = np.maximum(np.array(first.shape[1::-1]) // 4, 1).tolist()
    return cv2.transform(cv2.resize(cv2.subtract(first, second), size, interpolation=cv2.INTER_AREA), _YCC)


def _brightest(picture: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(picture[..., 0], picture[..., 1]), picture[..., 2])


def _shows_exposure(tones: np.ndarray, moved: np.ndarray, *, tiny: bool) -> bool:
    """Whether pixels that move by so much show a change of exposure, and nothing else.

    That moves all of a picture. No exposure moves black, so a thing that changes on black may as well be
    another thing, and a curve leads from any two tones to any other two.
    """
    # A tiny picture on black is a stroke, such as a digit, which is the same at any brightness.
    if tiny:
        return bool(np.mean((moved < 3) & (tones > 24)) <= _GROUND)
    # A slight change of exposure moves the shadows by less.
    still = moved < min(3, moved.max() / 8)
    if still.mean() > _GROUND:
        return False
    ground, share = _commonest(tones)
    if share <= _GROUND:
        return True
    figure = np.abs(tones.astype(int) - ground) > 12
    if not figure.any() or np.median(moved[~figure]) < 3:
        return False
    return bool(still[figure].mean() <= 0.5 and _commonest(tones[figure])[1] <= 0.5)


def _commonest(tones: np.ndarray) -> tuple[int, float]:
    """The commonest level, give or take three, and its share."""
    counts = np.convolve(np.bincount(tones.ravel(), minlength=256), np.ones(7), "same")
    return int(counts.argmax()), counts.max() / tones.size


def _clipped(picture: np.ndarray) -> float:
    """Black counts for little: darkening adds to it, and loses nothing."""
    sample = picture[::3, ::3]
    return np.count_nonzero(sample > 250) + 0.02 * np.count_nonzero(sample == 0)


def _tone_curve(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """A level of the target for each of the source.

    It is one smooth curve for all channels: with one each, or a free one, red would pass for blue.
    """
    pairs = source.ravel().astype(np.intp) * 256 + target.ravel()
    joint = np.bincount(pairs, minlength=1 << 16).reshape(256, 256)
    counts = joint.sum(1)
    medians = (joint.cumsum(1) < counts[:, None] / 2).sum(1)
    weight = counts**0.25
    curve = min(_fitted_curves(medians, weight), key=lambda curve: weight @ np.abs(curve - medians))
    return curve.astype(np.float32)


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
