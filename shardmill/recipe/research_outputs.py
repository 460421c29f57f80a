"""The options of the outputs that other code bases defined."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from shardmill.recipe.base import NAME_PATTERN, NameOrLocation, Options

Extractor = Literal["classification", "selfsupervised"]
Precision = Literal["fp32", "bf16", "fp16"]

# torchvision's weights, which the original IC-GAN uses.
ICGAN_MODEL = "timm/resnet50.tv_in1k"
CAPTIONING_MODEL = "timm/resnet101.tv_in1k"


class WholeOutput(Options):
    @model_validator(mode="before")
    @classmethod
    def _has_no_shards(cls, given: Any) -> Any:
        if isinstance(given, dict) and "append" in given:
            raise ValueError(
                f"{given.get('format')} numbers all of its samples in a few files, so it has no shards to "
                "append to; take `append` out of this output"
            )
        return given


class IcganOutput(WholeOutput):
    """IC-GAN's images, features and neighbours files."""

    format: Literal["icgan"] = "icgan"
    which_dataset: str | None = Field(None, pattern=NAME_PATTERN)
    """Names the files: imagenet, imagenet_lt, coco (uncropped) or another. By default, the recipe's name."""
    resolution: int = Field(128, ge=1, le=4096)
    """The side of each stored image, in pixels."""
    feature_extractor: Extractor = "classification"
    """How the model was trained. It is part of the file names."""
    backbone_feature_extractor: Literal["resnet50"] = "resnet50"
    """Part of the file names."""
    model: NameOrLocation | None = None
    """A ResNet-50 on the hub or in a weights file. For classification, timm/resnet50.tv_in1k by default."""
    precision: Precision = "fp32"
    """The model's arithmetic. Only fp32 gives the original's values."""
    feature_augmentation: bool = True
    """Also store the features of the mirrored images."""
    k_nn: int | None = Field(None, ge=1)
    """Neighbours of each image, within its split. By default 50 for ImageNet, otherwise 5."""
    chunk_size: int = Field(500, ge=1)
    """Rows in each HDF5 chunk."""
    compression: bool = False
    """Compress with LZF, which makes reading single rows much slower."""

    @model_validator(mode="after")
    def _has_a_model(self) -> Self:
        if self.feature_extractor == "selfsupervised" and not self.model:
            raise ValueError(
                "a selfsupervised extractor needs `model`: SwAV's swav_800ep_pretrain.pth.tar, or a hub name"
            )
        return self


class CaptioningOutput(WholeOutput):
    """ImageCaptioning.pytorch's vocabulary, labels and feature stores."""

    format: Literal["captioning"] = "captioning"
    model: NameOrLocation = CAPTIONING_MODEL
    """A ResNet on the hub or in a weights file."""
    precision: Precision = "fp32"
    """The model's arithmetic. Only fp32 gives the original's values."""
    max_length: int = Field(16, ge=1)
    """Longer captions are cut to this many words."""
    word_count_threshold: int = Field(5, ge=0)
    """Words that occur at most this often become UNK."""
    att_size: int = Field(14, ge=1, le=64)
    """The side of the grid of attention features."""
    features: Literal["dir", "lmdb", "h5", "none"] = "dir"
    """How the features are stored. With none, no model runs: bring your own stores."""


class CifarBinOutput(WholeOutput):
    """CIFAR-10's binary layout, as ExecuTorch's example reads it."""

    format: Literal["cifar_bin"] = "cifar_bin"
