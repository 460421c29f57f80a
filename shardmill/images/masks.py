"""Segmentation masks: a whole number for each pixel, which no step may blend or scale."""

import hashlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from shardmill.images.containers import webp_chunks
from shardmill.images.decoder import probe_opened, upright_values
from shardmill.images.limits import ImageError
from shardmill.images.plugins import identify, opened

# Raise it when the same file gives other values, or another reason.
VERSION = 1
IGNORE = 255
# Colours are numbered from 0, and stay below IGNORE.
MAX_COLORS = IGNORE
GRAY = 0x010101
_PNG_BITS_AT = 24
# JPEG's ringing stays within a block of an edge, and the most that it moves a value or a whole patch.
_BLOCK, _MOST_RINGING, _MOST_PATCH = 8, 104, 24
# The coarsest step for a block's mean that tells 1 from 0. It is that of quality 75.
_MOST_STEP = 8
EXPORT_AGAIN = "export the annotations again as a PNG"


def measure_mask(data: bytes) -> dict[str, Any]:
    """What ingest records of a mask's file, or a `reason`. `values` are colours if it is `colored`."""
    jpeg = data.startswith(b"\xff\xd8")
    try:
        mask, colored, orientation = _read(data)
    except ImageError as error:
        return {"reason": str(error), "jpeg": jpeg}
    if mask.dtype == np.uint8:
        values = np.flatnonzero(Image.fromarray(mask).histogram())
    else:
        # Only the first of a run can be new, and masks have long runs.
        flat = mask.ravel()
        values = np.unique(flat[np.r_[True, flat[1:] != flat[:-1]]])
    if colored and len(values) > MAX_COLORS and (values % GRAY).any():
        return {"reason": f"has {len(values):,} colours, so it is a picture or was resized with blending"}
    return {
        "mask_sha256": hashlib.sha256(data).hexdigest(),
        "width": mask.shape[1],
        "height": mask.shape[0],
        "orientation": orientation,
        "colored": colored,
        "jpeg": jpeg,
        "values": values[: MAX_COLORS + 1].tolist(),
    }


def decode_mask(data: bytes, colors: Sequence[int] = ()) -> np.ndarray:
    """The values, upright. An RGB mask gives each pixel's place among `colors`, or without any its grey."""
    mask, colored, _ = _read(data)
    if not colored:
        return mask
    if not colors:
        return mask.astype(np.uint8)
    order = np.argsort(colors)
    return order.astype(np.uint8)[np.searchsorted(np.take(colors, order), mask)]


def standard_mask(data: bytes, orientation: int, colors: Sequence[int]) -> bytes:
    """A file in which any reader finds the values: no palette, colours, rotation or metadata."""
    return encode_mask(upright_values(decode_mask(data, colors), orientation))


def encode_mask(mask: np.ndarray) -> bytes:
    """A grey PNG of 8 or 16 bits, or a TIFF for values that those can't hold."""
    low, high, file = int(mask.min()), int(mask.max()), io.BytesIO()
    if low < 0 or high > 0xFFFF:
        Image.fromarray(mask.astype(np.int32)).save(file, "TIFF", compression="tiff_adobe_deflate")
    else:
        kind = np.uint8 if high <= 0xFF and mask.dtype != np.uint16 else np.uint16
        Image.fromarray(mask.astype(kind)).save(file, "PNG", compress_level=3)
    return file.getvalue()


def nearest(old: int, new: int) -> np.ndarray:
    """For each of `new` pixels, the one of `old` that lies under its centre."""
    return (2 * np.arange(new) + 1) * old // (2 * new)


def resize_mask(mask: np.ndarray, width: int, height: int) -> np.ndarray:
    return mask[nearest(mask.shape[0], height)][:, nearest(mask.shape[1], width)]


def _read(data: bytes) -> tuple[np.ndarray, bool, int]:
    """The upright values, whether they are colours (0xRRGGBB), and the file's own orientation."""
    with opened(data, format := identify(data)) as image:
        orientation = probe_opened(image, data, format).orientation
        mode, mask = image.mode, np.asarray(image)
        if format == "jpeg" and mode != "CMYK":
            mode, mask = "L", _black_and_white(mask, getattr(image, "quantization", {}).get(0, [1])[0])
        elif _is_lossy(image, data, format):
            raise ImageError(f"is a lossy {format.upper()}, which changes the values; {EXPORT_AGAIN}")
    if mode not in ("1", "L", "P", "LA", "RGB", "RGBA", "F") and not mode.startswith("I"):
        raise ImageError(f"has {mode} pixels; save it as a grey or palette PNG")
    if mode == "F" and not (np.abs(mask) < 2**31).all() & (mask == np.rint(mask)).all():
        raise ImageError("has fractions, and a mask holds whole numbers")
    if format == "png" and mask.ndim == 3 and data[_PNG_BITS_AT] == 16:
        raise ImageError("has 16-bit colours; save it as a grey PNG")
    if mode == "1":
        mask = (mask != 0).astype(np.uint8)
    elif mode == "F":
        mask = mask.astype(np.int32)
    elif mode == "L" and format == "png":
        mask = mask // (255 // (2 ** data[_PNG_BITS_AT] - 1))  # Pillow stretches 2 and 4 bits
    elif mask.ndim == 3:
        mask = _packed(mask, has_alpha=mode != "RGB")
    mask = mask.astype(mask.dtype.newbyteorder("="), copy=False)
    return (
        upright_values(mask, orientation, format),
        mode.startswith("RGB") and mask.itemsize > 1,
        orientation,
    )


def _is_lossy(image: Image.Image, data: bytes, format: str) -> bool:
    if format == "webp":
        return any(name == b"VP8 " for name, _, _ in webp_chunks(data))
    return format in ("avif", "heif") or "jpeg" in str(image.info.get("compression"))


def _black_and_white(pixels: np.ndarray, step: int) -> np.ndarray:
    """A JPEG's 0 and 255, if compression explains every other value. `step` quantises a block's mean."""
    import cv2

    def square(reach: int) -> np.ndarray:
        return np.ones((2 * reach + 1, 2 * reach + 1), np.uint8)

    if step > _MOST_STEP:
        raise ImageError(f"is a JPEG of a quality under 75, which can erase a class; {EXPORT_AGAIN}")
    channels = cv2.split(pixels)
    mask = np.where(channels[len(channels) // 2] > 127, np.uint8(255), np.uint8(0))
    errors = np.maximum.reduce([cv2.absdiff(channel, mask) for channel in channels])
    near_edge = cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, square(_BLOCK)) > 0
    too_far = errors > near_edge * np.uint8(_MOST_RINGING)
    if too_far.any() or cv2.erode(errors, square(1)).max() > _MOST_PATCH:
        raise ImageError(
            f"is a JPEG that is not clearly black and white, so its values are lost; {EXPORT_AGAIN}"
        )
    return mask


def _packed(pixels: np.ndarray, has_alpha: bool) -> np.ndarray:
    """One number a pixel. Transparent ones are background, and on one flat colour alpha is the mask."""
    colors = pixels[..., :-1] if has_alpha else pixels
    mask = colors[..., 0]
    if colors.shape[2] == 3:
        mask = mask.astype(np.int32) << 16 | colors[..., 1].astype(np.int32) << 8 | colors[..., 2]
    if not has_alpha or (alpha := pixels[..., -1]).min() == 255:
        return mask
    return alpha if mask.min() == mask.max() else np.where(alpha == 0, 0, mask)
