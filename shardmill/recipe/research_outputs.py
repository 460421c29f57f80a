"""The options of the outputs that other code bases defined."""

from typing import Literal

from shardmill.recipe.base import Options


class IcganOutput(Options):
    """IC-GAN's images, features and neighbours files."""

    format: Literal["icgan"] = "icgan"


class CaptioningOutput(Options):
    """ImageCaptioning.pytorch's vocabulary, labels and feature stores."""

    format: Literal["captioning"] = "captioning"


class CifarBinOutput(Options):
    """CIFAR-10's binary layout, as ExecuTorch's example reads it."""

    format: Literal["cifar_bin"] = "cifar_bin"
