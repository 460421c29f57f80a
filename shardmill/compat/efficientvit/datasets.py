"""Labelled images in ImageFolder's order, from a folder, S3, an archive or a shardmill dataset."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image
from torch.utils.data import Dataset
from torchvision.datasets.folder import IMG_EXTENSIONS

from shardmill.compat.pictures import (
    check_readable,
    evaluation_split,
    listing_order,
    published_version,
    read_pictures,
    to_picture,
)
from shardmill.errors import InputError
from shardmill.loaders import ShardDataset
from shardmill.samples.pixels import locators
from shardmill.sources.opener import open_tree
from shardmill.sources.trees import Tree
from shardmill.store.locators import Locator
from shardmill.store.versions import Version

Read = Callable[[Sequence[str]], Iterator[Image.Image]]


class LabelledImages(Dataset):
    """Like ImageFolder. A sample is a name (a path, or a shardmill id) and a label."""

    def __init__(self, samples: list[tuple[str, int]], classes: list[str], read: Read) -> None:
        self.samples = self.imgs = samples
        self.targets = [label for _, label in samples]
        self.classes = classes
        self.class_to_idx = {name: label for label, name in enumerate(classes)}
        self.transform: Callable[[Image.Image], Any] | None = None
        self._read = read

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, int]]:
        """A batch is asked for at once, so that S3 serves its images side by side."""
        names, labels = zip(*(self.samples[index] for index in indices), strict=True)
        images = self._read(names)
        return list(zip(map(self.transform, images) if self.transform else images, labels, strict=True))


def train_and_test(uri: str) -> tuple[LabelledImages, LabelledImages | None]:
    if version := published_version(uri):
        split = evaluation_split(version)
        return _published(version, "train"), _published(version, split) if split else None
    train = _folder(open_tree(f"{uri.rstrip('/')}/train"), None)
    return train, _folder(open_tree(f"{uri.rstrip('/')}/val"), train.classes)


class _Files:
    def __init__(self, members: dict[str, Locator]) -> None:
        # Only an archive's members need more than their names.
        self.members = members

    def __call__(self, names: Sequence[str]) -> Iterator[Image.Image]:
        locators = [self.members.get(name) or Locator(name) for name in names]
        return (picture.image for picture in read_pictures(locators, names))


def _folder(tree: Tree, classes: list[str] | None) -> LabelledImages:
    endings = "|".join(ending[1:] for ending in IMG_EXTENSIONS)
    found = tree.files.filter(
        pc.match_substring_regex(tree.files["key"], rf"(?s)/.*\.({endings})$", ignore_case=True)
    )
    if not len(found):
        raise InputError(f"{tree.source} has no images in class folders; put them in {tree.source}/<class>/.")
    check_readable(found)
    found = found.append_column("class", pc.replace_substring_regex(found["key"], "(?s)/.*", ""))
    found = found.append_column("folder", pc.replace_substring_regex(found["key"], "/[^/]*$", ""))
    found = found.sort_by([(column, "ascending") for column in ("class", "folder", "key")])
    own = found["class"].unique().to_pylist()
    classes = classes or own
    if strangers := sorted(set(own) - set(classes)):
        raise InputError(
            f"{tree.source}/{strangers[0]} is not a class of train; rename or remove the folder."
        )
    labels = pc.index_in(found["class"], pa.array(classes)).to_pylist()
    unusual = found.filter(pc.or_(found["offset"].is_valid(), pc.not_equal(found["uri"], found["source"])))
    members = dict(zip(unusual["source"].to_pylist(), locators(unusual), strict=True))
    return LabelledImages(
        list(zip(found["source"].to_pylist(), labels, strict=True)), classes, _Files(members)
    )


class _Stored:
    def __init__(self, shards: ShardDataset, ids: list[str]) -> None:
        self.shards = shards
        self.rows = {id: row for row, id in enumerate(ids)}

    def __call__(self, ids: Sequence[str]) -> Iterator[Image.Image]:
        return (to_picture(self.shards.read(self.rows[id]), f"The sample {id}").image for id in ids)


def _published(version: Version, split: str) -> LabelledImages:
    shards = ShardDataset(version.uri, split)
    if not version.classes:
        raise InputError(f"{version.uri} has no labels; name a dataset whose images have classes.")
    ids = shards.samples["id"].to_pylist()
    labels = pc.index_in(shards.samples["label"], pa.array(version.classes)).fill_null(-1).to_pylist()
    # The listing's order is what makes the seeded splits those of the folder.
    order = listing_order(version, shards).tolist()
    return LabelledImages([(ids[row], labels[row]) for row in order], version.classes, _Stored(shards, ids))
