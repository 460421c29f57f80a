"""Instance-conditioned items: one image's feature with a neighbour's pixels."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from shardmill.compat.icgan.reading import Hdf5File
from shardmill.errors import InputError
from shardmill.formats.icgan_files import FEATURES, FLIPPED, Names, check_k, checked_unit_rows
from shardmill.knn import search

BALANCES = ("instance_balance", "nnclass_balance")
# The original's subsets of instances, which rest on files that its data commands don't write.
_UNSUPPORTED = ("kmeans_subsampled", "n_subsampled_data", "filter_hd")
_ALL = slice(None)


def get_dataset_hdf5(
    resolution: int,
    data_path: str | os.PathLike[str],
    *,
    which_dataset: str = "imagenet",
    split: str = "train",
    test_part: bool = False,
    longtail: bool | None = None,
    augment: bool = False,
    class_cond: bool = True,
    instance_cond: bool = False,
    feature_extractor: str = "classification",
    backbone_feature_extractor: str = "resnet50",
    which_nn_balance: str = "instance_balance",
    feature_augmentation: bool = False,
    k_nn: int = 50,
    load_in_mem_feats: bool = False,
    compute_nns: bool = False,
    ddp: bool = True,
    **config: Any,
) -> "InstanceDataset":
    """The dataset in a folder or S3 prefix of IC-GAN's files.

    `augment` mirrors half of the images, and `feature_augmentation` takes the mirrored image's feature half
    of the time. `compute_nns` searches in place of reading the neighbours file. `ddp` changes nothing: the
    ranks of one machine always share its copy of a remote file. The original's trainer passes its whole
    configuration, so other keywords are ignored. `longtail` is on by default for imagenet_lt only.
    """
    if asked := [name for name in _UNSUPPORTED if config.get(name, -1) != -1]:
        raise InputError(
            f"{asked[0]} is not supported; leave it at -1, and choose a subset with a recipe's select."
        )
    if which_nn_balance not in BALANCES:
        raise InputError(f"which_nn_balance is {which_nn_balance!r}; choose {' or '.join(BALANCES)}.")
    part = "test" if test_part else split
    names = Names(which_dataset, resolution, part, feature_extractor, backbone_feature_extractor, longtail)
    folder = os.fspath(data_path) or "."
    dataset = InstanceDataset(
        Hdf5File(folder, names.images, "extract"), class_cond, augment, which_nn_balance
    )
    if instance_cond:
        neighbors = (
            None if compute_nns else Hdf5File(folder, names.neighbors(k_nn), f"neighbors --k_nn {k_nn}")
        )
        features = Hdf5File(folder, names.features, "extract")
        dataset.condition_on(features, feature_augmentation, load_in_mem_feats)
        if neighbors:
            dataset.read_neighbors(neighbors)
        else:
            dataset.compute_neighbors(k_nn)
    return dataset


class InstanceDataset(Dataset):
    """Items are `(image, label, feature, radius)`.

    Without `class_cond` they have no label, and without `instance_cond` no feature or radius. Random choices
    come from NumPy's global generator, which PyTorch seeds in each worker.
    """

    sample_nns: np.ndarray
    sample_nns_radius: np.ndarray
    # After `compute_nns`: each image's distance to itself, then to each of its neighbours.
    kth_values: np.ndarray
    feature_dim: int
    _features: Hdf5File

    def __init__(self, images: Hdf5File, class_cond: bool, augment: bool, which_nn_balance: str) -> None:
        self._images = images
        self._class_cond = class_cond
        self._augment = augment
        self.which_nn_balance = which_nn_balance
        self.labels = images.read("labels", _ALL).astype(np.int64)
        self.resolution: int = images.dataset("imgs", len(self)).shape[-1]
        self._feature_keys: list[str] = []
        self._preloaded: dict[str, torch.Tensor] = {}

    def condition_on(self, features: Hdf5File, flipped: bool, preload: bool) -> None:
        self._features = features
        self._feature_keys = [FEATURES, FLIPPED] if flipped else [FEATURES]
        for key in self._feature_keys:
            self.feature_dim = features.dataset(key, len(self)).shape[1]
            if preload:
                self._preloaded[key] = self._unit_features(key)

    def read_neighbors(self, file: Hdf5File) -> None:
        for key in ("sample_nns", "sample_nns_radius"):
            file.dataset(key, len(self))
        self.sample_nns = file.read("sample_nns", _ALL)
        self.sample_nns_radius = file.read("sample_nns_radius", _ALL).astype(np.float64)
        if self.sample_nns.min() < 0 or self.sample_nns.max() >= len(self):
            raise file.malformed(f"has neighbours outside rows 0 to {len(self) - 1}")

    def compute_neighbors(self, k: int) -> None:
        check_k(k, len(self), self._features.name)
        units = self._preloaded[FEATURES] if self._preloaded else self._unit_features(FEATURES)
        self.sample_nns, distances = search(units, k)
        self.kth_values = np.pad(distances.astype(np.float32), ((0, 0), (1, 0)))
        self.sample_nns_radius = self.kth_values[:, k].astype(np.float64)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        shown = instance = range(len(self))[index]
        if self._feature_keys:
            neighbor = int(np.random.choice(self.sample_nns[index]))
            shown, instance = (
                (neighbor, instance) if self.which_nn_balance == BALANCES[0] else (shown, neighbor)
            )
        image = torch.from_numpy(self._images.read("imgs", shown)).float().div_(255).sub_(0.5).mul_(2)
        item: list[Any] = [image.flip(-1) if self._augment and np.random.randint(2) else image]
        if self._class_cond:
            item.append(int(self.labels[shown]))
        if self._feature_keys:
            item += [self._feature(instance), self.sample_nns_radius[instance]]
        return tuple(item) if len(item) > 1 else item[0]

    def sample_conditioning_instance_balance(
        self, batch_size: int, weights: Sequence[float] | None = None
    ) -> tuple[torch.Tensor | None, torch.Tensor]:
        """For the generator: a neighbour's label (with `class_cond`) and the feature of drawn instances."""
        instances = np.random.choice(len(self), batch_size, p=_shares(weights))
        labels = torch.from_numpy(self.labels[self._draw_neighbors(instances)]) if self._class_cond else None
        return labels, self._feature_batch(instances)

    def sample_conditioning_nnclass_balance(
        self, batch_size: int, weights: Sequence[float] | None = None, num_classes: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For the generator: drawn classes, each with the feature of a neighbour of one of its images."""
        classes = np.unique(self.labels) if weights is None else np.arange(len(weights))
        labels = np.random.choice(classes[:num_classes], batch_size, p=_shares(weights))
        members = np.array([np.random.choice(np.flatnonzero(self.labels == label)) for label in labels])
        return torch.from_numpy(labels), self._feature_batch(self._draw_neighbors(members))

    def _draw_neighbors(self, rows: np.ndarray) -> np.ndarray:
        return self.sample_nns[rows, np.random.randint(self.sample_nns.shape[1], size=len(rows))]

    def _feature_batch(self, rows: np.ndarray) -> torch.Tensor:
        return torch.stack(
            [torch.as_tensor(self._feature(row), dtype=torch.float32) for row in rows.tolist()]
        )

    def _feature(self, row: int) -> torch.Tensor | np.ndarray:
        key = self._feature_keys[np.random.randint(len(self._feature_keys))]
        if self._preloaded:
            return self._preloaded[key][row].clone()
        feature = self._features.read(key, row).astype(np.float64)
        norm = np.linalg.norm(feature)
        if not 0 < norm < np.inf:
            raise self._features.malformed(
                f"has a feature that is zero, NaN or infinite (row {row} of {key})"
            )
        return feature / norm

    def _unit_features(self, key: str) -> torch.Tensor:
        stored = self._features.dataset(key)
        return torch.from_numpy(
            checked_unit_rows(stored, self._features.name, np.empty(stored.shape, np.float32))
        )


def _shares(weights: Sequence[float] | None) -> np.ndarray | None:
    return None if weights is None else np.divide(weights, np.sum(weights, dtype=np.float64))
