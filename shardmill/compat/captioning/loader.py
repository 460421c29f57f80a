"""Batches of each split, made ahead of time on threads."""

import copy
import itertools
import os
import random
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from shardmill.compat.captioning.dataset import SPLITS, Batch, Dataset
from shardmill.compat.captioning.sampler import Index, MySampler
from shardmill.cores import core_count
from shardmill.errors import InputError
from shardmill.loaders.options import whole_number

DEFAULT_THREADS = 4


class DataLoader:
    """The original's loader, from its options object. Nothing runs until the first `get_batch`.

    Two further options are read if present: `seed` (else it comes from NumPy's global generator), and
    `num_workers`, the number of threads (0 makes each batch when it is asked for). Neither the threads nor a
    resume changes any batch.
    """

    def __init__(self, opt: Any) -> None:
        self.opt = opt
        self.batch_size = whole_number(getattr(opt, "batch_size", 16), "batch_size")
        self.dataset = Dataset(opt)
        self._threads = min(DEFAULT_THREADS, core_count())
        if getattr(opt, "num_workers", None) is not None:
            self._threads = whole_number(opt.num_workers, "num_workers", 0)
        # Where each split stands after the last batch that was handed out.
        self._samplers = {
            split: MySampler(members, split == "train", split == "train", getattr(opt, "seed", None))
            for split, members in self.dataset.split_ix.items()
        }
        # The batches in the making, each with where its split will stand after it.
        self._ahead: dict[str, deque[tuple[Future[Batch], MySampler]]] = {split: deque() for split in SPLITS}
        self._pool: ThreadPoolExecutor | None = None
        self._pid = os.getpid()

    def get_batch(self, split: str) -> Batch:
        if not len(self._sampler(split)):
            raise InputError(f"{self.opt.input_json} has no images in the split {split!r}; ask for another.")
        if self._threads < 1:
            indices, rng, after = self._draw(self._samplers[split])
            batch = self._make(split, indices, rng)
        else:
            self._read_ahead(split)
            future, after = self._ahead[split].popleft()
            try:
                batch = future.result()
            except BaseException:
                self._forget(split)
                raise
        self._samplers[split] = after
        return batch

    def reset_iterator(self, split: str) -> None:
        self._sampler(split)._reset_iter()
        self._forget(split)

    def get_vocab(self) -> dict[str, str]:
        return self.dataset.get_vocab()

    def get_vocab_size(self) -> int:
        return self.dataset.get_vocab_size()

    def get_seq_length(self) -> int:
        return self.dataset.get_seq_length()

    @property
    def vocab_size(self) -> int:
        return self.get_vocab_size()

    @property
    def seq_length(self) -> int:
        return self.get_seq_length()

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Plain JSON values, from which the very next batch follows, with its choice of captions."""
        return {split: sampler.state_dict() for split, sampler in self._samplers.items()}

    def load_state_dict(self, state_dict: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        """Resume from a state of this class or of the original. None changes nothing."""
        if state_dict is None:
            return
        if not isinstance(state_dict, Mapping):
            raise InputError(f"The saved state is a {type(state_dict).__name__}; pass what state_dict gave.")
        samplers = {split: copy.copy(sampler) for split, sampler in self._samplers.items()}
        for split, sampler in samplers.items():
            sampler.load_state_dict(state_dict.get(split, {}))
        self._samplers = samplers
        for split in SPLITS:
            self._forget(split)

    def _sampler(self, split: str) -> MySampler:
        if split not in SPLITS:
            raise InputError(f"There is no split {split!r}; ask for train, val or test.")
        return self._samplers[split]

    def _draw(self, before: MySampler) -> tuple[list[Index], random.Random, MySampler]:
        after = copy.copy(before)
        if not after.wrap and after.iter_counter == len(after):
            after._reset_iter()
        rng = random.Random(f"{after.seed} {after.epoch} {after.iter_counter}")
        count = self.batch_size if after.wrap else min(self.batch_size, len(after) - after.iter_counter)
        return list(itertools.islice(after, count)), rng, after

    def _make(self, split: str, indices: list[Index], rng: random.Random) -> Batch:
        return self.dataset.collate_func(self.dataset.read_items(indices, rng), split)

    def _read_ahead(self, split: str) -> None:
        # Threads don't survive a fork.
        if self._pool is None or self._pid != os.getpid():
            self._pool, self._pid = ThreadPoolExecutor(self._threads, "captions"), os.getpid()
            self._ahead = {name: deque() for name in SPLITS}
        ahead = self._ahead[split]
        while len(ahead) < self._threads + 2:
            indices, rng, after = self._draw(ahead[-1][1] if ahead else self._samplers[split])
            ahead.append((self._pool.submit(self._make, split, indices, rng), after))

    def _forget(self, split: str) -> None:
        while self._ahead[split]:
            self._ahead[split].pop()[0].cancel()
