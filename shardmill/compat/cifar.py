"""ExecuTorch's balanced CIFAR-10: see docs/compat/cifar.md."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from shardmill.compat.files import AnyPath, local_file
from shardmill.errors import InputError
from shardmill.formats.cifar_bin import SIDE, open_records, to_records
from shardmill.loaders.transforms import apply_transform
from shardmill.sources.files.opener import Opener
from shardmill.sources.readers.cifar_batches import parse_cifar_batch
from shardmill.store import files
from shardmill.store.objects import Store

__all__ = [
    "BalancedCIFARDataset",
    "count_images_per_class",
    "create_balanced_cifar_dataset",
    "get_data_loaders",
]

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
SHA256 = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
CLASSES = 10
MEAN = (0.4914, 0.4822, 0.4465)
STD = (0.2023, 0.1994, 0.2010)

_BATCHES = "cifar-10-batches-py"

Transform = Callable[[Image.Image], Any]


class _Records(Dataset[tuple[Any, int]]):
    def __init__(self, records: np.ndarray, transform: Transform | None) -> None:
        self._records = records
        self.transform = transform

    @property
    def data(self) -> np.ndarray:
        """uint8, of shape (n, 3072)."""
        return self._records["planes"].reshape(len(self), -1)

    @property
    def labels(self) -> np.ndarray:
        return np.array(self._records["label"], np.int64)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        record = self._records[index]
        image = Image.fromarray(record["planes"].transpose(1, 2, 0))
        item = apply_transform(self.transform, image, sample=index) if self.transform else image
        return item, int(record["label"])


class BalancedCIFARDataset(_Records):
    """A file in CIFAR's binary layout, here or on S3, memory-mapped. Items are a PIL image and a label."""

    def __init__(self, data_path: AnyPath, transform: Transform | None = None) -> None:
        self.data_path = files.absolute(data_path)
        super().__init__(self._map(), transform)

    # A spawned worker maps the file again, rather than receive a copy.
    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_records": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._records = self._map()

    def _map(self) -> np.ndarray:
        return open_records(local_file(self.data_path), files.redact(self.data_path))


def create_balanced_cifar_dataset(
    data_batch_path: AnyPath = "./data/cifar-10/cifar-10-batches-py/data_batch_1",
    output_path: AnyPath = "./data/cifar-10/extracted_data/train_data.bin",
    images_per_class: int = 100,
    *,
    allow_short_classes: bool = False,
) -> str:
    """Write the first `images_per_class` images of each class of a CIFAR-10 batch, and return the path.

    A class with fewer is an error, unless `allow_short_classes`.
    """
    if files.absolute(output_path) == files.absolute(data_batch_path):
        raise InputError(f"{files.redact(os.fspath(output_path))} is also the input; choose another output.")
    _write(output_path, _balanced(os.fspath(data_batch_path), images_per_class, allow_short_classes))
    return os.fspath(output_path)


def get_data_loaders(
    batch_size: int = 4,
    num_workers: int = 2,
    data_dir: AnyPath = "./data",
    use_balanced_dataset: bool = True,
    images_per_class: int = 100,
    *,
    allow_short_classes: bool = False,
    data_batch_paths: tuple[AnyPath | None, AnyPath | None] = (None, None),
    output_paths: tuple[AnyPath | None, AnyPath | None] = (None, None),
) -> tuple[DataLoader, DataLoader]:
    """The train and test loaders. CIFAR-10 is downloaded into `data_dir` if it is absent.

    With `use_balanced_dataset`, both .bin files are cut afresh. The two pairs of paths, each for train and
    test, stand in for the usual places under `data_dir`.
    """
    from torchvision import transforms

    root = files.absolute(data_dir)
    usual = [f"data_batch_{number}" for number in range(1, 2 if use_balanced_dataset else 6)], ["test_batch"]
    batches = [
        [files.absolute(given)] if given else _downloaded(root, names)
        for given, names in zip(data_batch_paths, usual, strict=True)
    ]
    normalise = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    augment = transforms.Compose(
        [transforms.RandomCrop(SIDE, padding=4), transforms.RandomHorizontalFlip(), normalise]
    )
    train: _Records
    test: _Records
    if use_balanced_dataset:
        outputs = [
            files.absolute(given or files.join(root, f"cifar-10/extracted_data/{split}_data.bin"))
            for given, split in zip(output_paths, ("train", "test"), strict=True)
        ]
        for output, other in (outputs, outputs[::-1]):
            if output == other or [output] in batches:
                raise InputError(
                    f"{files.redact(output)} is named twice; give each output a path of its own."
                )
        # Both are cut before either is written, so that bad input leaves a matching pair.
        subsets = [_balanced(batch, images_per_class, allow_short_classes) for (batch,) in batches]
        for output, subset in zip(outputs, subsets, strict=True):
            _write(output, subset)
        train, test = BalancedCIFARDataset(outputs[0], augment), BalancedCIFARDataset(outputs[1], normalise)
    else:
        train = _Records(np.concatenate([*map(_read_batch, batches[0])]), augment)
        test = _Records(_read_batch(batches[1][0]), normalise)
    return (
        DataLoader(train, batch_size, shuffle=True, num_workers=num_workers),
        DataLoader(test, batch_size, shuffle=False, num_workers=num_workers),
    )


def count_images_per_class(loader: Iterable[tuple[Any, Any]]) -> Counter[int]:
    """How many images of each class one pass gives, in the order of the classes."""
    return Counter(sorted(label for _, labels in loader for label in labels.tolist()))


def _read_batch(uri: str) -> np.ndarray:
    name = files.redact(uri)
    pixels, labels, _ = parse_cifar_batch(local_file(uri).read_bytes(), name)
    if not len(labels):
        raise InputError(f"{name} holds no images; fetch it again.")
    if (strays := np.flatnonzero((labels < 0) | (labels >= CLASSES))).size:
        raise InputError(
            f"{name} gives image {strays[0]} the label {labels[strays[0]]}, and CIFAR-10's run from 0 to 9; "
            "for other data, use a recipe with the cifar_bin output."
        )
    return to_records(labels, pixels.reshape(-1, 3, SIDE, SIDE))


def _balanced(uri: str, per_class: int, allow_short: bool) -> np.ndarray:
    if per_class < 1:
        raise InputError(f"images_per_class is {per_class}; it must be 1 or more.")
    records = _read_batch(uri)
    chosen = [np.flatnonzero(records["label"] == label)[:per_class] for label in range(CLASSES)]
    short = [f"class {label} has {len(rows)}" for label, rows in enumerate(chosen) if len(rows) < per_class]
    if short and not allow_short:
        raise InputError(
            f"{files.redact(uri)} has too few images for {per_class} of each class ({', '.join(short)}); "
            "ask for fewer, or pass --allow-short-classes (allow_short_classes in Python)."
        )
    return records[np.concatenate(chosen)]


def _write(uri: AnyPath, records: np.ndarray) -> None:
    uri = files.absolute(uri)
    # A file that is already right stays, so its folder may be read-only.
    with contextlib.suppress(OSError):
        if files.read_bytes(uri) == records.tobytes():
            return
    with files.writing(uri) as path:
        records.tofile(path)


def _downloaded(root: str, names: list[str]) -> list[str]:
    """The batches' places, after fetching the archive if one is absent. No file is overwritten."""
    uris = [files.join(root, _BATCHES, name) for name in names]
    if all(map(files.exists, uris)):
        return uris
    with FileLock(files.machine_cache() / "cifar-10.lock"), tempfile.TemporaryDirectory() as scratch:
        if all(map(files.exists, uris)):  # Another rank fetched it meanwhile.
            return uris
        # torchvision leaves the archive here.
        archive = files.join(root, URL.rsplit("/", 1)[-1])
        tree = Opener(Store(scratch)).tree(archive if files.exists(archive) else URL, SHA256)
        for entry in tree.matching(f"^{_BATCHES}/[^/]+$"):
            if not files.exists(target := files.join(root, entry.key)):
                with files.writing(target) as path:
                    path.write_bytes(entry.read())
    return uris
