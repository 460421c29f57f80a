"""The order of a split's images."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from torch.utils.data import Sampler

from shardmill.errors import InputError
from shardmill.loaders.order import hashed

# The image's place in the JSON, its 1-based position in the epoch, and whether it begins a later epoch.
Index = tuple[int, int, bool]


class MySampler(Sampler[Index]):
    """Goes through `index_list`, endlessly with `wrap`. An epoch's order follows from `seed` and `epoch`.

    Without a seed, one is drawn from NumPy's global generator, so `numpy.random.seed` decides it.
    """

    def __init__(self, index_list: Sequence[int], shuffle: bool, wrap: bool, seed: int | None = None) -> None:
        self.index_list = index_list
        self.shuffle = shuffle
        self.wrap = wrap
        self.seed = int(np.random.randint(2**31)) if seed is None else seed
        self.epoch = -1
        self._reset_iter()

    def _reset_iter(self) -> None:
        """Begin the next epoch. The original's callers know it by this name."""
        self.epoch += 1
        self.iter_counter = 0
        order = np.asarray(self.index_list, np.int64)
        if self.shuffle:
            order = order[np.argsort(hashed(np.arange(len(order)), int(self.seed), self.epoch))]
        self._order: list[int] = order.tolist()

    def __len__(self) -> int:
        return len(self.index_list)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Index:
        wrapped = self.iter_counter == len(self._order)
        if wrapped:
            self._reset_iter()
            if not self.wrap or not len(self._order):
                raise StopIteration
        self.iter_counter += 1
        return self._order[self.iter_counter - 1], self.iter_counter, wrapped

    def state_dict(self) -> dict[str, Any]:
        # The original's training loop asks after every step, so this must be quick.
        return {
            "index_list": self._order.copy(),
            "iter_counter": self.iter_counter,
            "seed": self.seed,
            "epoch": self.epoch,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any] | None = None) -> None:
        """Resume from a state of this class, or of the original, which has no `seed` or `epoch`."""
        if state_dict is None:
            return
        try:
            order, counter = [int(ix) for ix in state_dict["index_list"]], int(state_dict["iter_counter"])
            seed, epoch = int(state_dict.get("seed", self.seed)), int(state_dict.get("epoch", self.epoch))
        except (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                "A saved state needs index_list and iter_counter, and holds only whole numbers; "
                "pass what state_dict gave."
            ) from error
        if sorted(order) != sorted(self.index_list) or counter > len(order):
            raise InputError(
                f"The saved state (position {counter} of {len(order)} images) is not of this split of "
                f"{len(self)} images; use the same input_json and train_only, or pass None to start afresh."
            )
        if counter < 0:
            # The original had read ahead into the next epoch, so this many images of the last one remain.
            counter = counter % len(order) if self.wrap and order else 0
        self._order, self.iter_counter, self.seed, self.epoch = order, counter, seed, epoch
