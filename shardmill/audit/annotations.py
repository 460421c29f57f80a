"""What a dropped copy must not take with it: its captions, its objects and its mask."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import Column, encode, numbers, places, replace
from shardmill.samples.schema import OBJECTS

# Two boxes of one class that overlap this much (IoU) mark one object.
_SAME_BOX = 0.7


def merge_captions(samples: pa.Table, dropped: np.ndarray, keepers: np.ndarray) -> dict[str, Column]:
    """The captions and tokens, once each keeper has those of its dropped copies too. Empty for no change."""
    giving = numbers(pc.list_value_length(samples["captions"].take(dropped))) > 0
    if not giving.any():
        return {}
    receivers = np.unique(keepers[giving])
    donors, owners = np.r_[receivers, dropped[giving]], np.r_[receivers, keepers[giving]]
    merged: dict[int, list[tuple[str, list[str] | None]]] = {}
    seen: dict[int, set[str]] = {}
    given = (samples[name].take(donors).to_pylist() for name in ("captions", "tokens"))
    for owner, captions, tokens in zip(owners.tolist(), *given, strict=True):
        known = seen.setdefault(owner, set())
        pairs = zip(captions or [], tokens or [None] * len(captions or []), strict=True)
        merged.setdefault(owner, []).extend(pair for pair in pairs if pair[0] not in known)
        known.update(captions or [])
    new = {
        "captions": [[caption for caption, _ in pairs] for pairs in merged.values()],
        "tokens": [
            [words for _, words in pairs] if any(words for _, words in pairs) else None
            for pairs in merged.values()
        ],
    }
    return {
        name: replace(samples[name], receivers, pa.array(values, samples[name].type))
        for name, values in new.items()
    }


class Objects:
    """Each row's objects. They can't pass to a copy, whose frame may differ, so they decide what may go."""

    def __init__(self, samples: pa.Table, objects: pa.Table | None) -> None:
        objects = OBJECTS.empty_table() if objects is None else objects
        owner = places(objects["id"], samples["id"]) if len(objects) else np.empty(0, int)
        order = np.argsort(owner, kind="stable")
        self._owner, self._label = owner[order], encode(objects["label"])[0][order]
        self._image, self._mask = numbers(samples["image"]), encode(samples["mask_sha256"])[0]

        def filled(name: str) -> np.ndarray:
            return numbers(pc.list_value_length(objects[name])) > 0

        mask = filled("polygons") | np.asarray(objects["rle"].is_valid())
        self._extras = np.stack([mask, filled("keypoints")], 1)[order]
        boxes = np.zeros((len(objects), 4))
        boxes[filled("bbox")] = np.asarray(pc.list_flatten(objects["bbox"])).reshape(-1, 4)
        sizes = np.stack([numbers(samples[name])[owner] for name in ("width", "height")], 1)
        self._boxes = (np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) / np.tile(sizes, 2))[order]

    def amounts(self, rows: np.ndarray) -> np.ndarray:
        """How many boxes, masks and sets of keypoints each row has."""
        return self._objects_of(rows) + (self._mask[rows] >= 0)

    def _objects_of(self, rows: np.ndarray) -> np.ndarray:
        before = np.r_[0, (1 + self._extras.sum(1)).cumsum()]
        return before[np.searchsorted(self._owner, rows + 1)] - before[np.searchsorted(self._owner, rows)]

    def covered(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether each row's other row has all of its objects, and its mask."""
        covered = (rows == others) | (self._objects_of(rows) == 0)
        for place in np.flatnonzero(~covered):
            covered[place] = self._covers(others[place], rows[place])
        return covered & ((self._mask[rows] < 0) | (self._mask[rows] == self._mask[others]))

    def _covers(self, keeper: int, row: int) -> bool:
        ours, theirs = (slice(*np.searchsorted(self._owner, [one, one + 1])) for one in (row, keeper))
        if ours.stop - ours.start > theirs.stop - theirs.start:
            return False
        fits = self._label[ours, None] == self._label[theirs]
        fits &= (self._extras[ours, None] <= self._extras[theirs]).all(2)
        views = [self._boxes[ours]]
        if self._image[row] != self._image[keeper]:
            views.append(views[0][:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (1, 0, 1, 0))
        return any((fits & _overlapping(boxes, self._boxes[theirs])).any(1).all() for boxes in views)


def _overlapping(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For boxes given by their corners: whether each of the first is nearly each of the second."""
    low, high = np.maximum(first[:, None, :2], second[:, :2]), np.minimum(first[:, None, 2:], second[:, 2:])
    common = (high - low).clip(0).prod(2)
    ours, theirs = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second))
    return common >= _SAME_BOX * (ours[:, None] + theirs - common)
