"""The provider for class folders and shardmill datasets."""

import os
from collections.abc import Mapping
from typing import Any

from torchvision import transforms

from shardmill.compat.efficientvit.batches import Size
from shardmill.compat.efficientvit.datasets import train_and_test
from shardmill.compat.efficientvit.provider import DataProvider, parse_image_size
from shardmill.compat.efficientvit.transforms import (
    Cover,
    RandomCrop,
    augmentations,
    check_interpolation,
    resampling,
)
from shardmill.errors import InputError

_RRC_CONFIG: dict[str, Any] = {
    "train_interpolate": "random",
    "test_interpolate": "bicubic",
    "test_crop_ratio": 1.0,
}


class ImageNetDataProvider(DataProvider):
    """`data_dir` has class folders in `train` and `val` (the test set), or is a shardmill dataset."""

    name = "imagenet"
    data_dir: str | os.PathLike[str] = "/dataset/imagenet"
    n_classes = 1000

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        rrc_config: Mapping[str, Any] | None = None,
        data_aug: Mapping[str, Any] | list[Mapping[str, Any]] | None = None,
        train_batch_size: int = 128,
        test_batch_size: int | None = 128,
        valid_size: int | float | None = None,
        n_worker: int = 8,
        image_size: int | str | list[int | str] = 224,
        num_replicas: int | None = None,
        rank: int | None = None,
        train_ratio: float | None = None,
        drop_last: bool = False,
    ) -> None:
        self.data_dir = self.data_dir if data_dir is None else data_dir
        self.rrc_config = _RRC_CONFIG | dict(rrc_config or {})
        self.data_aug = data_aug
        for key in ("train_interpolate", "test_interpolate"):
            check_interpolation(self.rrc_config[key], f"rrc_config's {key}")
        if not self.rrc_config["test_crop_ratio"] > 0:
            raise InputError("rrc_config's test_crop_ratio must be above 0; 0.875 is common.")
        super().__init__(
            train_batch_size,
            test_batch_size,
            valid_size,
            n_worker,
            image_size,
            num_replicas,
            rank,
            train_ratio,
            drop_last,
        )

    def build_datasets(self) -> tuple[Any, Any, Any]:
        train_transform, valid_transform = self.build_train_transform(), self.build_valid_transform()
        train, test = train_and_test(os.fspath(self.data_dir))
        train.transform = train_transform
        if test is not None:
            test.transform = valid_transform
        return *self.sample_val_dataset(train, valid_transform), test

    def build_train_transform(self, image_size: Size | None = None) -> Any:
        size = parse_image_size(image_size or self.active_image_size)
        entries = [self.data_aug] if isinstance(self.data_aug, Mapping) else self.data_aug or []
        on_picture, on_tensor = augmentations(entries, self.mean_std["mean"])
        crop = [RandomCrop(size, self.rrc_config["train_interpolate"]), transforms.RandomHorizontalFlip()]
        return transforms.Compose([*crop, *on_picture, *self._to_tensor(), *on_tensor])

    def build_valid_transform(self, image_size: Size | None = None) -> Any:
        size = parse_image_size(image_size or self.active_image_size)
        cover = Cover(
            size, self.rrc_config["test_crop_ratio"], resampling(self.rrc_config["test_interpolate"])
        )
        return transforms.Compose([cover, transforms.CenterCrop(size), *self._to_tensor()])

    def _to_tensor(self) -> list[Any]:
        return [transforms.ToTensor(), transforms.Normalize(**self.mean_std, inplace=True)]
