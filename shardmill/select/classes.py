"""Which rows of one split show which class."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import leaders, members, places, whole


@dataclass(frozen=True)
class Classes:
    """A pair of `item` and `label` for each class in each candidate, sorted by item."""

    names: list[str]
    items: int
    item: np.ndarray
    label: np.ndarray

    @classmethod
    def of(cls, labels: pa.Table, names: list[str]) -> Self:
        """From the `label` and `labels` of the candidates. Without labels, a candidate is in no pair."""
        sole, lists = whole(labels["label"]), whole(labels["labels"])
        listed = pa.concat_arrays([sole, pc.list_flatten(lists)])
        names = [*names, *sorted(set(pc.unique(listed).drop_null().to_pylist()) - set(names))]
        label = places(listed, names)
        item = np.concatenate([np.arange(len(sole)), pc.list_parent_indices(lists).to_numpy()])
        return cls.paired(names, len(sole), item, label)

    @classmethod
    def paired(cls, names: list[str], items: int, item: np.ndarray, label: np.ndarray) -> Self:
        """From pairs in any order, which may repeat. A label of −1 is none."""
        pairs = np.sort((item.astype(np.int64) << 32 | label)[label >= 0])
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        return cls(names, items, pairs >> 32, pairs & 0xFFFFFFFF)

    @classmethod
    def numbered(cls, label: np.ndarray, count: int) -> Self:
        return cls(list(map(str, range(count))), len(label), np.arange(len(label)), label)

    @classmethod
    def none(cls, items: int) -> Self:
        return cls([], items, np.empty(0, np.int64), np.empty(0, np.int64))

    @property
    def several(self) -> bool:
        return bool((np.diff(self.item) == 0).any())

    def counts(self, repeat: np.ndarray | None = None) -> np.ndarray:
        weights = None if repeat is None else repeat[self.item]
        return np.bincount(self.label, weights, len(self.names)).astype(np.int64)

    def holders(self) -> list[np.ndarray]:
        return [self.item[pairs] for pairs in members(self.label, len(self.names))]

    def rarest(self) -> np.ndarray:
        """Each candidate's rarest class, or one past the last class when it has none."""
        found = np.full(self.items, len(self.names))
        found[self.item] = (
            self.label[leaders(self.item, self.counts()[self.label])] if self.several else self.label
        )
        return found
