"""Labelled images in ImageFolder's order, from a folder, S3, an archive or a shardmill dataset."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image
from torch.utils.data import Dataset
from torchvision.datasets.folder import IMG_EXTENSIONS

from shardmill.compat.class_folders import in_class_folders
from shardmill.compat.pictures import FilePictures, Read, StoredPictures, evaluation_split, published_version
from shardmill.errors import InputError
from shardmill.loaders.transforms import apply_transform
from shardmill.samples.codes import places
from shardmill.sources.files.opener import open_tree
from shardmill.sources.files.trees import Tree
from shardmill.store.versions import Version


class LabelledImages(Dataset):
    """Like ImageFolder. A sample is a name (a path, or a shardmill id) and a label."""

    def __init__(self, samples: list[tuple[str, int]], classes: list[str], read: Read) -> None:
        self.samples = self.imgs = samples
        self.targets = [label for _, label in samples]
        self.classes = classes
        self.class_to_idx = {name: label for label, name in enumerate(classes)}
        self.transform: Callable[[Image.Image], Any] | None = None
        self._read = read

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The reader is large and never changes, so copies share it."""
        copied = copy.copy(self)
        vars(copied).update(copy.deepcopy(vars(self), memo | {id(self._read): self._read}))
        return copied

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, int]]:
        """A batch is asked for at once, so that S3 serves its images side by side."""
        names, labels = zip(*(self.samples[index] for index in indices), strict=True)
        return [
            (
                apply_transform(self.transform, each.image, sample=name) if self.transform else each.image,
                label,
            )
            for each, name, label in zip(self._read(names), names, labels, strict=True)
        ]


def train_and_test(uri: str) -> tuple[LabelledImages, LabelledImages | None]:
    if version := published_version(uri):
        split = evaluation_split(version)
        return _published(version, "train"), _published(version, split) if split else None
    train = _folder(open_tree(f"{uri.rstrip('/')}/train"), None)
    return train, _folder(open_tree(f"{uri.rstrip('/')}/val"), train.classes)


def _folder(tree: Tree, classes: list[str] | None) -> LabelledImages:
    found = in_class_folders(tree, tuple(ending[1:] for ending in IMG_EXTENSIONS))
    own = found["class"].unique().to_pylist()
    classes = classes or own
    if strangers := sorted(set(own) - set(classes)):
        raise InputError(
            f"{tree.source}/{strangers[0]} is not a class of train; rename or remove the folder."
        )
    labels = pc.index_in(found["class"], pa.array(classes)).to_pylist()
    samples = list(zip(found["source"].to_pylist(), labels, strict=True))
    return LabelledImages(samples, classes, FilePictures(found))


def _published(version: Version, split: str) -> LabelledImages:
    if not version.classes:
        raise InputError(f"{version.uri} has no labels; name a dataset whose images have classes.")
    # The listing's order is what makes the seeded splits those of the folder.
    stored = StoredPictures(version, split)
    labels = places(stored.samples["label"], version.classes).tolist()
    samples = list(zip(stored.samples["id"].to_pylist(), labels, strict=True))
    return LabelledImages(samples, version.classes, stored)
