"""Images of more than 8 bits: their values, the levels that bring them to 8 bits, and new bytes for them."""

import io
import math
from typing import NamedTuple

import numpy as np
from PIL import Image, TiffImagePlugin

from shardmill.images.limits import ImageError, check_pixels

_PNG_BITS_AT = 24
_WIDTH, _HEIGHT, _BITS = 256, 257, 258
# GIS programs mark a missing value with about the largest float.
_NO_DATA = 1e30
# Depth cameras and elevation maps use these. As the ends of a range, they would flatten all the rest.
_MARKERS = (65535, -32768, -32767, -9999)


class Levels(NamedTuple):
    """The values that become 0 and 255."""

    black: float
    white: float


class Scaled(bytes):
    """A deep image's file, with its source's levels. `decode` applies them."""

    levels: Levels


def with_levels(data: bytes, black: float | None, white: float | None) -> bytes:
    if black is None or white is None:
        return data
    scaled = Scaled(data)
    scaled.levels = Levels(black, white)
    return scaled


def levels_for(low: float, high: float, *, floats: bool) -> Levels:
    """The smallest round range that holds these values, since sensors often put 12 bits into 16."""

    def bound(value: float) -> float:
        if floats and value < 128:
            return 1.0 if 1 / 16 < value <= 1 or value <= 0 else 2.0 ** math.ceil(math.log2(value))
        return 2.0 ** max(8, math.ceil(math.log2(max(value, 0) + 1))) - 1

    if 0 < 4 * (high - low) < low:  # far from zero, as a thermal camera's are
        step = 2.0 ** math.ceil(math.log2(high - low))
        return Levels(math.floor(low / step) * step, math.ceil(high / step) * step)
    return Levels(-bound(-low) if low < 0 else 0.0, bound(high))


def value_range(values: np.ndarray) -> tuple[float, float]:
    """The lowest and highest value, without alpha and missing values."""
    values = values[..., :3] if values.ndim == 3 else values
    if values.dtype.kind == "f":
        values = values[np.abs(values) < np.float64(_NO_DATA)]
    if not values.size:
        return 0.0, 0.0
    ends = float(values.min()), float(values.max())
    if markers := [end for end in ends if end in _MARKERS]:
        rest = values[~np.isin(values, markers)]
        return (float(rest.min()), float(rest.max())) if rest.any() else ends
    return ends


def to_8_bits(values: np.ndarray, levels: Levels) -> Image.Image:
    """A grey, RGB or RGBA picture. Missing values are black."""
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = values.astype(np.float32)
        if values.dtype.kind == "f":
            scaled[~(np.abs(scaled) < _NO_DATA)] = levels.black
        scaled -= levels.black
        scaled *= 255 / (levels.white - levels.black)
    if values.ndim == 3 and values.shape[2] == 4:
        scaled[..., 3] = values[..., 3] * (255 if values.dtype.kind == "f" else 255 / 65535)
    return Image.fromarray(np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8))


def read_values(image: Image.Image, data: bytes) -> np.ndarray | None:
    """The values of a file that Pillow has opened, or None if 8 bits hold them."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        narrow = image.mode.startswith("I;16") or image.format == "PPM"
        return values.astype(np.uint16, copy=False) if narrow else values
    # Pillow keeps only the upper 8 bits of colour.
    return _read_with_opencv(data) if is_deep(image, data) else None


def is_deep(image: Image.Image, data: bytes) -> bool:
    if image.mode.startswith(("I", "F")):
        return True
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.mode in ("RGB", "RGBA") and np.max(image.tag_v2.get(_BITS, 8)) > 8
    return image.format == "PNG" and data[_PNG_BITS_AT] == 16 and "transparency" not in image.info


def read_unusual_tiff(data: bytes) -> np.ndarray | None:
    """The values of a deep TIFF that Pillow can't open, such as one of doubles or of colour floats."""
    try:
        tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if data[2] == ord("+") else 8])
        (file := io.BytesIO(data)).seek(tags.next)
        tags.load(file)
        width, height, bits = int(tags[_WIDTH]), int(tags[_HEIGHT]), int(np.max(tags[_BITS]))
    except Exception:  # A reader can fail in any way on damaged bytes.
        return None
    check_pixels(width, height)
    return _read_with_opencv(data) if bits > 16 else None


def _read_with_opencv(data: bytes) -> np.ndarray:
    import cv2

    try:
        values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        values = None
    if values is None or values.shape[2:] not in ((), (3,), (4,)):
        raise ImageError("does not decode: its 16-bit or float data is damaged or not supported")
    return _swap_red_and_blue(values)


def _swap_red_and_blue(values: np.ndarray) -> np.ndarray:
    return values if values.ndim == 2 else values[..., [2, 1, 0, 3][: values.shape[2]]]


def encode_values(values: np.ndarray, size: tuple[int, int] | None, format: str) -> bytes:
    """A PNG or a TIFF of the same depth. Shrinking averages areas, so no value leaves the range."""
    import cv2

    if size and size != values.shape[1::-1]:
        resized = cv2.resize(values.astype(np.float64), size, interpolation=cv2.INTER_AREA)
        values = (resized if values.dtype.kind == "f" else np.rint(resized)).astype(values.dtype)
    # Without this, OpenCV gives colour floats a lossy encoding.
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 1 if values.dtype.kind == "f" else 5] * (format == "tiff")
    return cv2.imencode(f".{format}", np.ascontiguousarray(_swap_red_and_blue(values)), options)[1].tobytes()
