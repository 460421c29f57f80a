"""Resizing, flipping and normalising. Pixels stay uint8 until they are written where they will be used."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch.nn.functional import interpolate

from shardmill.compat.detection.boxes import BoxList
from shardmill.compat.detection.config import count_option, option
from shardmill.errors import InputError
from shardmill.loaders.options import whole_number


@dataclass(frozen=True)
class Transform:
    min_sizes: Sequence[int]
    max_size: int | None
    flips: bool
    to_bgr255: bool
    mean: Sequence[float]
    std: Sequence[float]
    dtype: torch.dtype

    def __call__(self, image: Image.Image, target: BoxList) -> tuple[torch.Tensor, BoxList]:
        target, flipped = self.choose(target, random.Random(random.getrandbits(64)))
        out = torch.empty(3, target.size[1], target.size[0], dtype=self.dtype)
        self.draw(image, flipped, out)
        return out, target

    def choose(self, target: BoxList, chance: random.Random) -> tuple[BoxList, bool]:
        """Draw a size and a flip. Returns the target after both, and whether it was flipped."""
        width, height = target.size
        short, long = sorted(target.size)
        side = chance.choice(self.min_sizes)
        if self.max_size is not None and long / short * side > self.max_size:
            side = max(round(self.max_size * short / long), 1)
        size = (side, int(side * height / width)) if width < height else (int(side * width / height), side)
        flipped = self.flips and chance.random() < 0.5
        target = target.resize(size)
        return target.transpose(0) if flipped else target, flipped

    def draw(self, image: Image.Image, flipped: bool, out: torch.Tensor) -> None:
        """Fill `out`, of shape (3, height, width), with the normalised picture."""
        if flipped:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
        pixels = pixels.view(1, image.height, image.width, 3).permute(0, 3, 1, 2).contiguous()
        planes = interpolate(pixels, out.shape[1:], mode="bilinear", antialias=True)[0]
        order, full = ((2, 1, 0), 1) if self.to_bgr255 else ((0, 1, 2), 255)
        for plane, channel, mean, std in zip(out, order, self.mean, self.std, strict=True):
            # Half precision rounds once, at the end.
            values = plane.copy_(planes[channel]) if out.dtype == torch.float32 else planes[channel].float()
            values.sub_(mean * full)
            if std * full != 1:
                values.div_(std * full)
            plane.copy_(values)


def build_transforms(cfg: Any, is_train: bool = True, is_fp16: bool | None = None) -> Transform:
    """The transform that a configuration describes. By default, `OPT_LEVEL` decides on float16."""
    stage = "TRAIN" if is_train else "TEST"
    name, longest = f"INPUT.MIN_SIZE_{stage}", f"INPUT.MAX_SIZE_{stage}"
    sizes = option(cfg, name)
    sizes = sizes if isinstance(sizes, list | tuple) and sizes else [sizes]
    mean, std = (option(cfg, f"INPUT.PIXEL_{statistic}") for statistic in ("MEAN", "STD"))
    if len(mean) != 3 or len(std) != 3 or not all(std):
        raise InputError(
            "INPUT.PIXEL_MEAN and INPUT.PIXEL_STD need three numbers each, and no deviation of 0."
        )
    if is_fp16 is None:
        is_fp16 = (option(cfg, "OPT_LEVEL") or option(cfg, "SOLVER.OPT_LEVEL")) in ("O2", "O3", "O4")
    return Transform(
        min_sizes=[whole_number(size, name) for size in sizes],
        max_size=None if option(cfg, longest) is None else count_option(cfg, longest),
        flips=is_train,
        to_bgr255=bool(option(cfg, "INPUT.TO_BGR255")),
        mean=tuple(mean),
        std=tuple(std),
        dtype=torch.float16 if is_fp16 else torch.float32,
    )
