"""The base of every provider: seeded splits, loaders, and the image size."""

import copy
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from shardmill.compat.efficientvit.batches import ResolutionLoader, Size, draw_sizes, evaluation_batches
from shardmill.errors import InputError

# torchvision's datasets keep these beside `samples`, entry for entry.
_COMPANIONS = ("targets", "imgs")


def parse_image_size(size: int | str | Sequence[int]) -> Size:
    """The height and width that 224, "224-192" or (224, 192) stands for."""
    sides: list[Any] = list(size) if isinstance(size, list | tuple) else [size]
    if isinstance(size, str) and re.fullmatch(r"\d+(-\d+)?", size):
        sides = list(map(int, size.split("-")))
    if len(sides) not in (1, 2) or not all(isinstance(side, Integral) and int(side) > 0 for side in sides):
        raise InputError(
            f"The image size is {size!r}; use a number of pixels, or a height and width as 'H-W'."
        )
    return int(sides[0]), int(sides[-1])


def random_drop_data(
    dataset: Any, drop_size: int, seed: int, keys: Sequence[str] = ("samples",)
) -> tuple[Any, Any]:
    """Split a dataset by a seeded permutation of the lists that `keys` names.

    Returns the dataset itself, left with the rest, and a copy that holds the first `drop_size`.
    """
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(seed)).tolist()
    columns = _columns(dataset, keys)
    head = _copy(dataset, keys)
    for key, values in columns.items():
        for part, rows in ((head, order[:drop_size]), (dataset, order[drop_size:])):
            is_array = isinstance(values, np.ndarray | torch.Tensor)
            setattr(part, key, values[rows] if is_array else [values[row] for row in rows])
    return dataset, head


def _columns(dataset: Any, keys: Sequence[str]) -> dict[str, Any]:
    companions = [key for key in _COMPANIONS if _is_column(vars(dataset).get(key), len(dataset))]
    return {key: getattr(dataset, key) for key in (*keys, *companions)}


def _copy(dataset: Any, keys: Sequence[str]) -> Any:
    """Deep, since a dataset may wrap another, but for the long lists, which a split replaces."""
    return copy.deepcopy(dataset, {id(values): values for values in _columns(dataset, keys).values()})


def _is_column(values: Any, count: int) -> bool:
    return isinstance(values, list | tuple | np.ndarray | torch.Tensor) and len(values) == count


class DataProvider:
    """Holds the `train`, `valid` and `test` loaders.

    A subclass supplies `build_datasets`, `build_train_transform` and `build_valid_transform`. Its datasets
    apply their `transform` attribute, and keep their items in the lists that `data_keys` names.
    """

    data_keys: ClassVar[Sequence[str]] = ("samples",)
    mean_std: ClassVar[dict[str, list[float]]] = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    SUB_SEED = 937162211
    VALID_SEED = 2147483647

    name: str

    def __init__(
        self,
        train_batch_size: int,
        test_batch_size: int | None,
        valid_size: int | float | None,
        n_worker: int,
        image_size: int | str | list[int | str],
        num_replicas: int | None = None,
        rank: int | None = None,
        train_ratio: float | None = None,
        drop_last: bool = False,
    ) -> None:
        if valid_size is not None and not valid_size > 0:
            raise InputError(f"valid_size is {valid_size}; use a share below 1, a count, or None.")
        if train_ratio is not None and not train_ratio > 0:
            raise InputError(f"train_ratio is {train_ratio}; use a share above 0, or None.")
        self.train_batch_size = train_batch_size
        self.test_batch_size = train_batch_size if test_batch_size is None else test_batch_size
        self.valid_size = valid_size
        self.num_replicas = num_replicas
        self.rank = rank
        self.image_size: Size | list[Size]
        if isinstance(image_size, list) and image_size:
            self.image_size = sorted(map(parse_image_size, image_size))
            self.active_image_size = self.image_size[-1]
        else:
            self.image_size = self.active_image_size = parse_image_size(image_size)  # type: ignore[arg-type]
        self._epoch = 0
        self._recalibration: dict[tuple[Size, int, int], list[Any]] = {}

        train, valid, test = self.build_datasets()
        if train_ratio is not None and train_ratio < 1:
            count = int(train_ratio * len(train))
            if not count:
                raise InputError(f"train_ratio {train_ratio} leaves none of {len(train)} images; raise it.")
            _, train = random_drop_data(train, count, self.SUB_SEED, self.data_keys)
        self.train = self.build_dataloader(train, train_batch_size, n_worker, drop_last=drop_last, train=True)
        self.valid = self.build_dataloader(
            valid, self.test_batch_size, n_worker, drop_last=False, train=False
        )
        self.test = self.build_dataloader(test, self.test_batch_size, n_worker, drop_last=False, train=False)
        if self.valid is None:
            self.valid = self.test

    @property
    def data_shape(self) -> tuple[int, ...]:
        return 3, *self.active_image_size

    def build_datasets(self) -> tuple[Any, Any, Any]:
        """The train, valid and test datasets. The last two may be None."""
        raise NotImplementedError

    def build_train_transform(self, image_size: Size | None = None) -> Any:
        """With a list of sizes, this is asked for a transform for each."""
        raise NotImplementedError

    def build_valid_transform(self, image_size: Size | None = None) -> Any:
        raise NotImplementedError

    def build_dataloader(
        self, dataset: Any, batch_size: int, n_worker: int, drop_last: bool, train: bool
    ) -> Any:
        """A shuffled loader for training, else one that gives each image once, in order."""
        if dataset is None:
            return None
        options: dict[str, Any] = {"num_workers": n_worker, "pin_memory": torch.cuda.is_available()}
        sampler: DistributedSampler | None = None
        if self.num_replicas is not None:
            sampler = DistributedSampler(dataset, self.num_replicas, self.rank)
            if not train:
                batches = evaluation_batches(
                    len(dataset), batch_size, sampler.rank, self.num_replicas, drop_last
                )
                return DataLoader(dataset, batch_sampler=batches, **options)
        options |= {"sampler": sampler, "shuffle": train and sampler is None, "drop_last": drop_last}
        if not (train and isinstance(self.image_size, list)):
            return DataLoader(dataset, batch_size, **options)
        loader = ResolutionLoader(dataset, batch_size, **options)
        loader.sizes, loader.transform_for = self._sizes, self.build_train_transform
        return loader

    def _sizes(self, count: int) -> list[Size]:
        return draw_sizes(self.image_size, self._epoch, count)  # type: ignore[arg-type]

    def set_epoch(self, epoch: int) -> None:
        """Choose the sizes of the next pass's batches and, when distributed, its order."""
        self._epoch = epoch
        if isinstance(self.train.sampler, DistributedSampler):
            self.train.sampler.set_epoch(epoch)

    def assign_active_image_size(self, new_size: int | str | Size) -> None:
        """Change the size of valid, test and recalibration images."""
        self.active_image_size = parse_image_size(new_size)
        transform = self.build_valid_transform(self.active_image_size)
        for loader in (self.valid, self.test):
            if loader is not None:
                loader.dataset.transform = transform

    def sample_val_dataset(self, train_dataset: Any, valid_transform: Any) -> tuple[Any, Any]:
        """What is left to train on, and the `valid_size` images that are held out, if any."""
        if self.valid_size is None:
            return train_dataset, None
        total = len(train_dataset)
        count = int(self.valid_size * total if self.valid_size < 1 else self.valid_size)
        if not 0 < count < total:
            raise InputError(
                f"valid_size {self.valid_size} holds out {count} of {total} training images; "
                "choose one that leaves some on both sides."
            )
        train_dataset, valid_dataset = random_drop_data(train_dataset, count, self.VALID_SEED, self.data_keys)
        valid_dataset.transform = valid_transform
        return train_dataset, valid_dataset

    def build_sub_train_loader(self, n_samples: int, batch_size: int) -> list[Any]:
        """Whole training batches at the active size, for resetting BatchNorm's statistics."""
        key = self.active_image_size, n_samples, batch_size
        if key not in self._recalibration:
            # Permuted even when all are taken, or each batch would hold one class.
            whole = _copy(self.train.dataset, self.data_keys)
            _, subset = random_drop_data(whole, n_samples, self.SUB_SEED, self.data_keys)
            subset.transform = self.build_train_transform(image_size=self.active_image_size)
            loader = self.build_dataloader(subset, batch_size, self.train.num_workers, True, False)
            repeats = max(1, n_samples // max(len(subset), 1))
            self._recalibration[key] = [batch for batch in loader for _ in range(repeats)]
        return self._recalibration[key]
