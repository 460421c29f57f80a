"""Where two pictures differ, once they are aligned as the audit aligns them."""

from typing import Any

import cv2
import numpy as np

from shardmill.audit.differences import Differences
from shardmill.audit.registration import Placement, View, cut, placements
from shardmill.images.decoder import decode_and_probe

_SIDE = 1024
# A place stands out by at least this many levels of 255, and by this multiple of the usual difference.
_FAINTEST, _STANDS_OUT = 14, 4
_PLACES = 16


def differences(first: bytes, second: bytes) -> dict[str, Any]:
    """`verdict` is identical, alike, places or unaligned.

    `common` and each of `places` have a box in each picture: x, y, width and height, as shares of its size.
    """
    if first == second:
        return {"verdict": "identical", "places": []}
    views = _view(first), _view(second)
    tried = [_compare(placement) for placement in placements(*views)]
    if not (aligned := [one for one in tried if one]):
        return {"verdict": "unaligned", "places": []}
    placement, box, spots = min(aligned, key=lambda one: one[2].mean())
    mirrored = placement.second is not views[1]

    def in_both(corners: np.ndarray) -> list[list[float]]:
        ours, theirs = corners / views[0].frame[1], placement.forward(corners) / views[1].frame[1]
        if mirrored:
            theirs[:, 0] = 1 - theirs[::-1, 0]
        return [[*one[0].tolist(), *(one[1] - one[0]).tolist()] for one in (ours, theirs)]

    pixel = (box[1] - box[0]) / spots.shape[::-1]
    places = [{"boxes": in_both(box[0] + part * pixel), "levels": level} for part, level in _places(spots)]
    return {
        "verdict": "places" if places else "alike",
        "places": places,
        "common": in_both(box),
        "mirrored": mirrored,
        "levels": round(float(spots.max())),
    }


def _view(data: bytes) -> View:
    picture = decode_and_probe(data, longer_side=2 * _SIDE)[0]
    picture.thumbnail((2 * _SIDE, 2 * _SIDE))
    return View(picture)


def _compare(placement: Placement) -> tuple[Placement, np.ndarray, np.ndarray] | None:
    """With the part of the first picture that both show, and the difference at each of its pixels."""
    box = placement.overlap(placement.first.frame, placement.second.frame)
    size = (box[1] - box[0]) * np.minimum(placement.scale, 1)
    if size.min() < 4:
        return None
    size = np.maximum(np.rint(size * min(1, _SIDE / size.max())), 4).astype(int)
    ours, theirs = (
        cut(placement.first.picture, box, size),
        cut(placement.second.picture, placement.forward(box), size),
    )
    return placement, box, Differences(ours, theirs).spots


def _places(spots: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """The corners of each patch that stands out, the weightiest first, and its largest difference."""
    reach = max(spots.shape) // 200 + 1
    # Edges that lie a pixel apart differ in thin lines. Those count only where nothing broader does.
    broad = cv2.morphologyEx(spots, cv2.MORPH_OPEN, np.ones((reach + 2,) * 2, np.uint8))
    strength = broad if broad.max() > max(spots.max() / 2, 2 * _FAINTEST) else spots
    marked = strength > max(_FAINTEST, _STANDS_OUT * np.quantile(strength, 0.7), strength.max() / 2.5)
    joined = cv2.dilate(marked.astype(np.uint8), np.ones((2 * reach + 1,) * 2, np.uint8))
    count, patches, boxes, _ = cv2.connectedComponentsWithStats(joined)
    weights = np.bincount(patches[marked], spots[marked], count)
    order = [patch for patch in np.argsort(-weights)[:_PLACES] if weights[patch] > weights.max() / 12]
    return [
        (np.cumsum(boxes[patch, :4].reshape(2, 2), axis=0), round(float(spots[patches == patch].max())))
        for patch in order
    ]
