"""The crops and augmentations of ImageNet training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torchvision import transforms

from shardmill.compat.efficientvit.batches import Size
from shardmill.errors import InputError

_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")


def resampling(name: str) -> Image.Resampling:
    if name == "random":
        name = _INTERPOLATIONS[int(torch.randint(len(_INTERPOLATIONS), ()))]
    return Image.Resampling[name.upper()]


def check_interpolation(name: str, field: str) -> None:
    if name not in (*_INTERPOLATIONS, "random"):
        raise InputError(f"{field} is {name!r}; use random, or one of {', '.join(_INTERPOLATIONS)}.")


@dataclass(frozen=True)
class RandomCrop:
    size: Size
    interpolation: str

    def __call__(self, image: Image.Image) -> Image.Image:
        top, left, height, width = transforms.RandomResizedCrop.get_params(image, [0.08, 1.0], [3 / 4, 4 / 3])
        crop = image.crop((left, top, left + width, top + height))
        return crop.resize(self.size[::-1], resampling(self.interpolation))


@dataclass(frozen=True)
class Cover:
    """Resizes a picture, in its own proportions, to the least that covers `size` / `crop_ratio`."""

    size: Size
    crop_ratio: float
    interpolation: Image.Resampling

    def __call__(self, image: Image.Image) -> Image.Image:
        height, width = (math.ceil(side / self.crop_ratio) for side in self.size)
        if height * image.width >= width * image.height:
            width = height * image.width // image.height
        else:
            height = width * image.height // image.width
        return image.resize((width, height), self.interpolation)


def augmentations(entries: Sequence[Mapping[str, Any]], mean: Sequence[float]) -> tuple[list[Any], list[Any]]:
    """What `data_aug` asks for: the steps on the picture, and those on the normalised tensor."""
    on_picture, on_tensor = [], []
    for entry in entries:
        if entry.get("name") == "randaug":
            from timm.data import rand_augment_transform

            given = {"n": 2, "m": 9, "mstd": 1.0, "inc": 1, "tpct": 0.45} | dict(entry)
            policy = "-".join(["rand", *(f"{key}{given[key]}" for key in ("n", "m", "mstd", "inc"))])
            fill = tuple(min(round(value * 255), 255) for value in mean)
            settings = {
                "translate_pct": given["tpct"],
                "img_mean": fill,
                "interpolation": resampling("bicubic"),
            }
            on_picture.append(rand_augment_transform(policy, settings))
        elif entry.get("name") == "erase" and "p" in entry:
            from timm.data.random_erasing import RandomErasing

            on_tensor.append(RandomErasing(entry["p"], device="cpu"))
        else:
            raise InputError(
                f"data_aug has {dict(entry)}; use the name randaug, or erase with a probability p."
            )
    return on_picture, on_tensor
