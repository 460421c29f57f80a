"""The options of each kind of source."""

import os
import re
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, ValidationInfo, field_validator

from shardmill.recipe.base import Location, NameOrLocation, Options, anchored
from shardmill.recipe.plugins import Plugins

HUB_PREFIX = "hf://datasets/"
MASK_SUFFIX = r"[_.-][^/\\]*[^/\\.]"


class SourceOptions(Options):
    uri: Location = Field(min_length=1, title="URI")
    """A path or URL: a folder, a file, or a zip or tar."""
    name: str | None = None
    """Part of every sample's id. Give one when two sources hold the same relative paths."""
    split: str | None = None
    """The split of samples that don't name their own."""
    only: list[str] | None = Field(default=None, min_length=1)
    """List only these of the source's own splits, such as [test]."""
    sha256: str | None = Field(default=None, pattern="^[0-9a-fA-F]{64}$", title="SHA-256")
    """The hash that the file or archive must have."""
    levels: list[float] | None = Field(default=None, min_length=2, max_length=2)
    """Black and white in its 16-bit and float images, such as [0, 4095]. By default, chosen for it."""

    @field_validator("levels")
    @classmethod
    def _range_rises(cls, given: list[float] | None) -> list[float] | None:
        if given and given[0] >= given[1]:
            raise ValueError("give the lower value first, such as [0, 4095]")
        return given


class MaskedSource(SourceOptions):
    masks: str | None = Field(default=None, min_length=1)
    """A folder of masks, the name of several folders, or a suffix such as _mask."""

    @field_validator("masks")
    @classmethod
    def _anchor_a_folder(cls, given: str | None, info: ValidationInfo) -> str | None:
        return given if given is None or re.fullmatch(MASK_SUFFIX, given) else anchored(given, info)


class FolderSource(MaskedSource):
    """Images in one sub-folder a class, or in one flat folder without labels."""

    kind: Literal["folder"] = "folder"
    label: str | None = Field(default=None, min_length=1)
    """One class for all of its images."""
    metadata: list[Location] = []
    """Tables or lists about its images. One named metadata is always read."""
    split_folders: list[str] | None = None
    """The folders that are splits, in place of the usual names."""


class TableColumns(Options):
    """Which column has each role."""

    path: str | None = None
    """The column of paths or S3 keys."""
    url: str | None = Field(default=None, title="URL")
    """The column of URLs."""
    label: str | None = None
    """The column of class names."""
    caption: str | None = None
    """The column of captions."""
    split: str | None = None
    """The column of splits."""
    group: str | None = None
    """The column whose equal values keep samples in one split."""
    box: list[str] | None = Field(default=None, min_length=1, max_length=4)
    """The four columns of a box, or the one that holds all four numbers."""
    classes: list[str] | None = Field(default=None, min_length=1)
    """Columns of 0 and 1, one for each class."""


class TableSource(SourceOptions):
    """A CSV, TSV, JSONL, Parquet or text file of URLs, S3 keys or paths."""

    kind: Literal["table"] = "table"
    root: Location | None = None
    """Where relative paths start. By default, the table's folder."""
    columns: TableColumns = TableColumns()
    label_separator: str | None = Field(default=None, min_length=1)
    """What separates several labels, such as a semicolon."""
    masks: str | None = Field(default=None, min_length=1)
    """A column of masks' paths, a folder under root, or a suffix such as _mask."""
    header: list[str] | None = Field(default=None, min_length=1)
    """Column names, for a file without a header row."""
    box_format: Literal["xyxy", "xywh", "cxcywh"] | None = None
    """Two corners, a corner and a size, or a centre and a size, where the columns' names don't say."""


class CifarSource(SourceOptions):
    """CIFAR-10 or CIFAR-100 batches, Python or binary."""

    kind: Literal["cifar"] = "cifar"
    labels: Literal["fine", "coarse"] = "fine"
    """CIFAR-100's 100 classes, or their 20 groups."""


class CocoSource(SourceOptions):
    """Images with COCO's boxes, masks, keypoints and captions."""

    kind: Literal["coco"] = "coco"
    annotations: Location | list[Location]
    """One JSON file, or several about the same images."""

    @field_validator("annotations", mode="before")
    @classmethod
    def _paths_as_text(cls, given: object) -> object:
        if not isinstance(given, list | tuple):
            return given
        if not given:
            raise ValueError("name at least one JSON file")
        return [os.fspath(each) if isinstance(each, os.PathLike) else each for each in given]


class VocSource(MaskedSource):
    """A Pascal VOC folder."""

    kind: Literal["voc"] = "voc"


class YoloSource(SourceOptions):
    """Images with YOLO's boxes or polygons, in a text file each."""

    kind: Literal["yolo"] = "yolo"
    uri: Location = Field(min_length=1, title="URI")
    """The data.yaml, Darknet's .data file, or the folder or archive that holds the dataset."""


class KarpathySource(SourceOptions):
    """Images with captions in Karpathy's JSON."""

    kind: Literal["karpathy"] = "karpathy"
    annotations: Location
    """The JSON file."""


class WebDatasetSource(SourceOptions):
    """WebDataset tars, such as img2dataset's or a shardmill dataset's."""

    kind: Literal["webdataset"] = "webdataset"


class HuggingFaceColumns(Options):
    """Which column has each role, where the dataset's features don't say."""

    image: str | None = None
    """The column of images."""
    label: str | None = None
    """The column of classes."""
    caption: str | None = None
    """The column of captions."""
    group: str | None = None
    """The column whose equal values keep samples in one split."""


class HuggingFaceSource(SourceOptions):
    """A Hugging Face dataset: its Parquet files, or its name on the hub."""

    kind: Literal["huggingface"] = "huggingface"
    uri: NameOrLocation = Field(min_length=1, title="URI")
    """A Parquet file, a folder or an archive of them, or a name on the hub."""
    config: str | None = None
    """The configuration, for a dataset that has several."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    columns: HuggingFaceColumns = HuggingFaceColumns()


class SourcePlugin(SourceOptions):
    """The base of a kind that a package adds under the entry point group `shardmill.sources`."""

    kind: str

    @abstractmethod
    def rows(self) -> Any:
        """Dicts, or a pandas or Arrow table, with the columns of a table source."""


_Builtin = (
    FolderSource
    | TableSource
    | CifarSource
    | CocoSource
    | VocSource
    | YoloSource
    | KarpathySource
    | WebDatasetSource
    | HuggingFaceSource
)
KINDS = Plugins("shardmill.sources", "kind", SourcePlugin, _Builtin)
Source = Annotated[_Builtin, Discriminator("kind"), KINDS]
