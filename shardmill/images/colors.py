"""Any 8-bit colour mode to RGB, with transparency laid over white."""

from PIL import Image

_WHITE = 255


def rescale_transparent_color(image: Image.Image, file_bits: int) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but leaves its transparent colour at the file's depth."""
    color = image.info.get("transparency")
    if isinstance(color, int) and image.mode == "L" and file_bits < 8:
        image.info["transparency"] = min(255, color * 255 // (2**file_bits - 1))
    elif isinstance(color, tuple) and file_bits == 16:
        image.info["transparency"] = tuple(level >> 8 for level in color)


def to_rgb(image: Image.Image) -> tuple[Image.Image, bool]:
    """The picture, and whether `image.convert("RGB")` gives the same one."""
    if not image.has_transparency_data:
        return (image if image.mode == "RGB" else image.convert("RGB")), True
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    alpha = layer.getchannel("A")
    if alpha.getextrema()[0] == 255:
        return layer.convert("RGB"), True
    picture = Image.new("RGB", image.size, (_WHITE,) * 3)
    picture.paste(layer, mask=alpha)
    return picture, False
