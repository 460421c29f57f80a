"""Any colour mode and bit depth to 8-bit RGB, with transparency laid over white."""

import numpy as np
from PIL import Image

_WHITE = 255


def is_deep(image: Image.Image) -> bool:
    """Whether the image is grey with more than 8 bits, which Pillow's own conversion clips."""
    return image.mode.startswith(("I", "F"))


def rescale_transparent_color(image: Image.Image, file_bits: int) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour at the file's depth."""
    color = image.info.get("transparency")
    if isinstance(color, int) and image.mode == "L" and file_bits < 8:
        image.info["transparency"] = min(255, color * 255 // (2**file_bits - 1))
    elif isinstance(color, tuple) and file_bits == 16:
        image.info["transparency"] = tuple(level >> 8 for level in color)


def to_rgb(image: Image.Image) -> tuple[Image.Image, bool]:
    """The picture, and whether `image.convert("RGB")` gives the same one."""
    if is_deep(image):
        return _deep_to_gray(image).convert("RGB"), False
    if not image.has_transparency_data:
        return (image if image.mode == "RGB" else image.convert("RGB")), True
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    alpha = layer.getchannel("A")
    if alpha.getextrema()[0] == 255:
        return layer.convert("RGB"), True
    picture = Image.new("RGB", image.size, (_WHITE,) * 3)
    picture.paste(layer, mask=alpha)
    return picture, False


def _deep_to_gray(image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    levels = values.astype(np.float32)
    np.nan_to_num(levels, copy=False, posinf=0, neginf=0)
    low, high = min(0.0, float(levels.min())), float(levels.max())
    # Sensors put 8 or 12 bits into 16, and would come out black at the full scale.
    scales = (1, 255, 4095, 65535) if image.mode == "F" else (255, 4095, 65535)
    if low == 0:
        high = next((scale for scale in scales if high <= scale), high)
    levels -= low
    levels *= 255 / (high - low or 1)
    gray = np.rint(levels, out=levels).astype(np.uint8)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = _WHITE
    return Image.fromarray(gray)
