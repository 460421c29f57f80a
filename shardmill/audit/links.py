"""Compared pairs of images, and what they say about rows of the table."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from shardmill.samples.codes import leaders


class Partners(NamedTuple):
    """For each row that asked: its best match (−1 for none), how good, and whether it is a copy."""

    row: np.ndarray
    score: np.ndarray
    sure: np.ndarray


@dataclass(frozen=True)
class Links:
    """Each image's links lie together, from `starts[image]`: copies first, then by falling score."""

    starts: np.ndarray
    target: np.ndarray
    score: np.ndarray
    sure: np.ndarray

    @classmethod
    def between(
        cls, images: int, first: np.ndarray, second: np.ndarray, score: np.ndarray, sure: np.ndarray
    ) -> Self:
        source = np.concatenate([first, second], dtype=np.int32)
        target = np.concatenate([second, first], dtype=np.int32)
        score, sure = np.tile(score, 2), np.tile(sure, 2)
        worseness = ((3 - score - 2 * sure) * 2**30).astype(np.uint32)
        order = np.argsort(source.astype(np.int64) << 32 | worseness, kind="stable")
        starts = np.concatenate([[0], np.bincount(source, minlength=images).cumsum()])
        return cls(starts, target[order], score[order], sure[order])

    def joined(self, askers: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every link between two lists of places, as positions in each list and in the links.

        A place is `context << 32 | image`, and links join only places of one context. `among` is sorted.
        """
        images = askers & 0xFFFFFFFF
        counts = self.starts[images + 1] - self.starts[images]
        asker = np.repeat(np.arange(len(askers)), counts)
        link = np.arange(len(asker)) + (self.starts[images] - counts.cumsum() + counts)[asker]
        found = lookup((askers - images)[asker] + self.target[link], among)
        return asker[found >= 0], found[found >= 0], link[found >= 0]


def families(images: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each image, the lowest image that a chain of these pairs leads to."""
    root = np.arange(images)
    while (root[first] != root[second]).any():
        ours, theirs = root[first], root[second]
        np.minimum.at(root, np.maximum(ours, theirs), np.minimum(ours, theirs))
        while (root != root[root]).any():
            root = root[root]
    return root


def lookup(wanted: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each value first is in a sorted array, or −1."""
    if not len(among):
        return np.full(len(wanted), -1)
    places = np.minimum(np.searchsorted(among, wanted), len(among) - 1)
    return np.where(among[places] == wanted, places, -1)


def partners(
    links: Links,
    place: np.ndarray,
    rank: np.ndarray,
    askers: np.ndarray,
    among: np.ndarray,
    *,
    identical: bool = True,
) -> Partners:
    """Each asking row's best match among other rows. The row of lowest rank stands for its place.

    With `identical`, another row of the same file is the best match of all.
    """
    among = among[np.lexsort((rank[among], place[among]))]
    places = place[among]
    found = Partners(np.full(len(askers), -1), np.zeros(len(askers), np.float32), np.zeros(len(askers), bool))
    for start in range(0, len(askers), 1 << 18):
        asker, other, link = links.joined(place[askers[start : start + (1 << 18)]], places)
        best = np.flatnonzero(np.diff(asker, prepend=-1))
        asker = asker[best] + start
        found.row[asker] = among[other[best]]
        found.score[asker], found.sure[asker] = links.score[link[best]], links.sure[link[best]]
    if identical and len(among):
        same = lookup(place[askers], places)
        twin = np.minimum(same + (among[same] == askers), len(among) - 1)
        twinned = (same >= 0) & (places[twin] == place[askers]) & (among[twin] != askers)
        found.row[twinned], found.score[twinned], found.sure[twinned] = among[twin[twinned]], 1, True
    return found


def best_of(groups: np.ndarray, rank: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each of these rows, the one of lowest rank in its group. `groups` has an item for each of them."""
    return rows[leaders(groups, rank[rows])]
