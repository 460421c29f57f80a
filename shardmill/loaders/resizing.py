"""Antialiased bilinear resizing, by torch's fastest path: uint8, in four interleaved channels."""

import cv2
import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

# On other CPUs, such as Arm's, torch has no fast kernel for this, and Pillow is several times as fast.
_BY_TORCH = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def crop_and_resize(picture: Image.Image, box: tuple[int, ...], flip: bool, out: np.ndarray) -> None:
    """Put a box (left, top, right, bottom) of an RGB picture into `out`: uint8, (3, height, width)."""
    left, top, right, bottom = box
    if not _BY_TORCH:
        small = picture.crop((left, top, right, bottom)).resize(out.shape[:0:-1], Image.Resampling.BILINEAR)
        out[:] = np.asarray(small)[:, :: -1 if flip else 1].transpose(2, 0, 1)
        return
    cropped = np.empty((1, bottom - top, right - left, 4), np.uint8)
    # Pillow keeps four bytes to a pixel too. Pasting onto an array's memory crops in one copy, where the
    # public `crop` and `tobytes` make four, which adds 4 to 7% to a photo's decoding and resizing.
    canvas = Image.frombuffer("RGBX", (right - left, bottom - top), cropped, "raw", "RGBX", 0, 1)
    canvas.im.paste(picture.im, (-left, -top, picture.width - left, picture.height - top))
    source = torch.from_numpy(cropped.transpose(0, 3, 1, 2))
    resized = (
        interpolate(source, out.shape[1:], mode="bilinear", antialias=True).numpy()[0].transpose(1, 2, 0)
    )
    # OpenCV mirrors and separates channels several times as fast as torch or NumPy.
    cv2.split(cv2.flip(resized, 1) if flip else resized, [*out, np.empty(out.shape[1:], np.uint8)])
