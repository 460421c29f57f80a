"""Where one picture lies in another, to a fraction of a pixel, if it was resized, cut, padded or mirrored."""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageOps

from shardmill.audit.lazy import lazy
from shardmill.audit.previews import DETAILED, content_box

# The longer sides at which a placement is found, and at which it is made exact.
_ROUGH, _FINE = 80, 320
# Correlations of detail: worth comparing, and so good that no other placement will do better.
_PLAUSIBLE, _ALIGNED = 0.5, 0.8
_KEYPOINT_SIDE, _KEYPOINTS, _FEWEST_MATCHES = 256, 400, 6
_STOP = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-4)


class View:
    """An RGB picture, and what is needed to place it. A box is two corners, and a point is (x, y)."""

    def __init__(self, picture: Image.Image, content: np.ndarray | None = None) -> None:
        self.picture, self.gray = picture, picture.convert("L")
        self.frame = np.array([(0, 0), picture.size], float)
        self.content = content_box(self.gray).astype(float) if content is None else content
        self.padded = bool((self.content != self.frame).any())

    def mirrored(self) -> "View":
        content = self.content.copy()
        content[:, 0] = self.picture.width - content[::-1, 0]
        return View(ImageOps.mirror(self.picture), content)

    @lazy
    def keypoints(self) -> tuple[np.ndarray, np.ndarray]:
        """SIFT's points and their descriptors."""
        size = np.maximum(np.rint(self.frame[1] * _KEYPOINT_SIDE / self.frame.max()), 8)
        levels = cut(self.gray, self.frame, size.astype(int))
        sift = cv2.SIFT.create(_KEYPOINTS, contrastThreshold=0.01)
        found, descriptors = sift.detectAndCompute(cv2.normalize(levels, None, 0, 255, cv2.NORM_MINMAX), None)
        return (np.reshape([point.pt for point in found], (-1, 2)) + 0.5) * self.frame[1] / size, descriptors


@dataclass(frozen=True)
class Placement:
    """A point `p` of the first picture is `p * scale + shift` of the second."""

    first: View
    second: View
    scale: np.ndarray
    shift: np.ndarray

    def forward(self, points: np.ndarray) -> np.ndarray:
        return points * self.scale + self.shift

    def backward(self, points: np.ndarray) -> np.ndarray:
        return (points - self.shift) / self.scale

    def overlap(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The part of a box of the first picture that a box of the second covers."""
        theirs = self.backward(second)
        return np.stack([np.maximum(first[0], theirs[0]), np.minimum(first[1], theirs[1])])

    @property
    def offset(self) -> float:
        """How far the two frames lie apart, in pixels of the second picture."""
        return float(np.abs(self.forward(self.first.frame) - self.second.frame).max())


def cut(
    picture: Image.Image,
    box: np.ndarray,
    size: np.ndarray,
    method: Image.Resampling = Image.Resampling.BICUBIC,
) -> np.ndarray:
    corners = tuple(box.clip(0, picture.size).ravel().tolist())
    return np.asarray(picture.resize(tuple(size.tolist()), method, corners, reducing_gap=3))


def placements(first: View, second: View) -> Iterator[Placement]:
    """Likely placements, the cheapest to find first. In some, the second picture is mirrored."""
    sides = [second, second.mirrored()]
    starts = [_stretch(first, side, first.frame, side.frame) for side in sides]
    if first.padded or second.padded:
        starts += [_stretch(first, side, first.content, side.content) for side in sides]
    correlation, placement = max((_refine(start, _ROUGH) for start in starts), key=lambda found: found[0])
    if correlation > _ALIGNED:
        side = placement.second
        if exact := placement.offset < side.frame.max() / _ROUGH / 4:
            yield _stretch(first, side, first.frame, side.frame)
        correlation, placement = _refine(placement, _FINE)
        if not exact or placement.offset > 0.1:
            yield placement
    # Tiny pictures have too few keypoints to be worth the search.
    for side in sides if min(*first.picture.size, *second.picture.size) >= DETAILED else []:
        if correlation <= _ALIGNED and (start := _match_keypoints(first, side)):
            correlation, placement = _refine(start, _FINE)
            if correlation > _PLAUSIBLE:
                yield placement


def _stretch(first: View, second: View, ours: np.ndarray, theirs: np.ndarray) -> Placement:
    scale = (theirs[1] - theirs[0]) / (ours[1] - ours[0])
    return Placement(first, second, scale, theirs[0] - ours[0] * scale)


def _match_keypoints(first: View, second: View) -> Placement | None:
    (ours, our_descriptors), (theirs, their_descriptors) = first.keypoints, second.keypoints
    if min(len(ours), len(theirs)) < _FEWEST_MATCHES:
        return None
    nearest = cv2.BFMatcher().knnMatch(our_descriptors, their_descriptors, 2)
    clear = [best for best, rival in nearest if best.distance < 0.8 * rival.distance]
    if len(clear) < _FEWEST_MATCHES:
        return None
    ours, theirs = ours[[match.queryIdx for match in clear]], theirs[[match.trainIdx for match in clear]]
    reach = 1.5 * second.frame.max() / _KEYPOINT_SIDE
    warp, agreeing = cv2.estimateAffine2D(ours, theirs, ransacReprojThreshold=reach)
    if warp is None or agreeing.sum() < _FEWEST_MATCHES or warp.diagonal().min() <= 0:
        return None
    middle = ours[agreeing.ravel() > 0].mean(0)
    return Placement(first, second, warp.diagonal(), warp @ np.append(middle, 1) - middle * warp.diagonal())


def _refine(start: Placement, side: int) -> tuple[float, Placement]:
    """A better placement, and the correlation of the pictures' detail there."""
    first, second = start.first, start.second
    box = start.overlap(first.content, second.content)
    extent = box[1] - box[0]
    if min(*extent, *(extent * start.scale)) < 4:
        return 0, start
    size = np.maximum(np.rint(extent * min(side / extent.max(), *start.scale, 1)), 8).astype(int)
    ours, theirs = _detail(cut(first.gray, box, size)), _detail(cut(second.gray, start.forward(box), size))
    try:
        correlation, warp = cv2.findTransformECC(  # type: ignore[call-overload]
            ours, theirs, np.eye(2, 3, dtype=np.float32), cv2.MOTION_AFFINE, _STOP, None, 3
        )
    except cv2.error:  # It did not converge: the pictures are unrelated or blank.
        return 0, start
    # A copy is not turned or sheared, so only the stretch and the centre's move are taken.
    stretch, centre, middle = warp.diagonal().astype(float), (size - 1) / 2, box.mean(0)
    if not stretch.min() > 0.5:
        return 0, start
    move = (warp @ np.append(centre, 1) - centre) * extent / size
    scale = start.scale * stretch
    return correlation, Placement(first, second, scale, start.forward(middle + move) - middle * scale)


def _detail(levels: np.ndarray) -> np.ndarray:
    floats = levels.astype(np.float32)
    return floats - cv2.blur(floats, (9, 9))
