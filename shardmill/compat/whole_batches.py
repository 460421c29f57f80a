"""A DataLoader whose workers are told more about each batch than its indices."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset

from shardmill.loaders.workers import unchanged


class WholeBatchLoader(DataLoader):
    """`dataset`, `sampler` and `batch_sampler` stay the caller's own, since training code reads them."""

    def plan(self) -> tuple[Callable[..., Any], Iterable[tuple]]:
        """What makes a batch in a worker, and its arguments for each batch of one pass."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        make, jobs = self.plan()
        loader = DataLoader(
            _Batches(make),
            batch_size=None,
            sampler=_Jobs(jobs, self.__len__),
            collate_fn=unchanged,
            num_workers=self.num_workers,
            pin_memory=self.pin_memory,
            worker_init_fn=self.worker_init_fn,
            multiprocessing_context=self.multiprocessing_context,
            generator=self.generator,
            prefetch_factor=self.prefetch_factor,
        )
        return iter(loader)


@dataclass(frozen=True)
class _Jobs:
    """Gives the iterator a length, as a plain DataLoader's has."""

    jobs: Iterable[tuple]
    count: Callable[[], int]

    def __iter__(self) -> Iterator[tuple]:
        return iter(self.jobs)

    def __len__(self) -> int:
        return self.count()


class _Batches(Dataset):
    def __init__(self, make: Callable[..., Any]) -> None:
        self.make = make

    def __getitem__(self, job: tuple) -> Any:
        return self.make(*job)
