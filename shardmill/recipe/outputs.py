"""The options of each output format."""

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field

from shardmill.recipe.base import Options, Size
from shardmill.recipe.plugins import Plugins
from shardmill.recipe.research_outputs import CaptioningOutput, CifarBinOutput, IcganOutput


class ImageOutput(Options):
    resize: int | None = Field(None, ge=1)
    """Shrink the shorter side to at most this."""
    encode: Literal["jpg", "png", "webp"] | None = None
    """Re-encode every image. By default, bytes stay as they came."""
    quality: int = Field(95, ge=1, le=100)
    """The quality of re-encoded JPEG and WebP."""
    strip_metadata: bool = False
    """Remove EXIF, GPS, XMP and comments."""
    features: bool = False
    """Carry each image's vector."""
    append: bool = False
    """Leave samples in the latest version's shards, and put new ones into new shards."""


class ShardedOutput(ImageOutput):
    shard_size: Size = 256_000_000
    """About how large a shard grows, such as 256MB."""


class WebDatasetOutput(ShardedOutput):
    """Plain tars for webdataset, timm and Hugging Face datasets."""

    format: Literal["webdataset"] = "webdataset"


class Hdf5Output(ShardedOutput):
    """HDF5 shards."""

    format: Literal["hdf5"] = "hdf5"


class LmdbOutput(ShardedOutput):
    """LMDB shards."""

    format: Literal["lmdb"] = "lmdb"


class HuggingFaceOutput(ShardedOutput):
    """Parquet shards with Image and ClassLabel columns."""

    format: Literal["huggingface"] = "huggingface"


class FolderOutput(ImageOutput):
    """One folder a class, for ImageFolder."""

    format: Literal["folder"] = "folder"


class CocoOutput(ImageOutput):
    """Images with COCO's JSON files."""

    format: Literal["coco"] = "coco"


class YoloOutput(ImageOutput):
    """Images, label files and data.yaml, for Ultralytics."""

    format: Literal["yolo"] = "yolo"
    shapes: Literal["boxes", "polygons"] | None = None
    """By default, boxes for COCO's objects, and polygons where a YOLO source drew them."""
    crowds: bool = True
    """Write COCO's crowds, which YOLO can't mark, as one object each."""


class FormatPlugin(ShardedOutput):
    """The base of a format that a package adds under the entry point group `shardmill.formats`."""

    # Raise it when the same samples give other bytes.
    version: ClassVar[int] = 1
    # Ends each shard's name. Without one, a shard may be a folder or several files.
    suffix: ClassVar[str] = ""

    format: str

    @abstractmethod
    def write(self, samples: Iterator[Any], path: Path) -> None:
        """Store one shard at `path`. Each sample has a `key`, `image`, `label`, `record` and `vector`."""


_Builtin = (
    WebDatasetOutput
    | Hdf5Output
    | LmdbOutput
    | HuggingFaceOutput
    | FolderOutput
    | CocoOutput
    | YoloOutput
    | IcganOutput
    | CaptioningOutput
    | CifarBinOutput
)
FORMATS = Plugins("shardmill.formats", "format", FormatPlugin, _Builtin)
Output = Annotated[_Builtin, Discriminator("format"), FORMATS]
