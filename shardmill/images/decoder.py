"""The one decoder: any supported image's bytes to the upright RGB picture that a viewer shows."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from shardmill.images import deep, jpeg
from shardmill.images.colors import rescale_transparent_color, to_rgb
from shardmill.images.containers import exif_orientation, png_chunks
from shardmill.images.limits import ImageError
from shardmill.images.plugins import identify, opened

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The readers of these formats report the displayed size and turn the picture themselves.
_TURNED_BY_READER = ("tiff", "heif")
_ORIENTATION_TAG = 0x0112
_PNG_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_PNG_BITS_AT = 24


class Probe(NamedTuple):
    format: str  # by content, in lower case
    width: int  # as displayed
    height: int
    orientation: int  # EXIF's 1 to 8
    plain: bool  # whether stock Pillow's `Image.open(...).convert("RGB")` shows what `decode` does
    # Only decoding tells these: the type of the values and, beyond 8 bits, their range.
    depth: str = "uint8"
    low: float | None = None
    high: float | None = None


def decode(data: bytes, *, at_least: tuple[int, int] | None = None) -> Image.Image:
    """Decode to 8-bit RGB, as displayed. Raises ImageError.

    With `at_least` (width, height), the picture may come at a reduced scale no smaller than that.
    A deep image is scaled by the levels that it comes with (`deep.Scaled`), or else by its own range.
    """
    return decode_and_probe(data, at_least=at_least)[0]


def probe(data: bytes) -> Probe:
    """What the header says. A picture that may have transparent pixels counts as not plain."""
    format = identify(data)
    if format == "jpeg":
        return _probe_jpeg(jpeg.read_header(data))
    try:
        with opened(data, format) as image:
            found = probe_opened(image, data, format)
            return found._replace(
                plain=found.plain and not (deep.is_deep(image, data) or image.has_transparency_data)
            )
    except ImageError:
        if format == "tiff":
            return _read(data, format)[1]
        if not (bare := _bare_png(data, format)):
            raise
    return _displayed(format, probe(bare)[1:3], _png_orientation(data))._replace(plain=False)


def decode_and_probe(
    data: bytes, *, at_least: tuple[int, int] | None = None, longer_side: int | None = None
) -> tuple[Image.Image, Probe]:
    """Both at the cost of one. Here a picture whose alpha channel turns out opaque is plain.

    `longer_side` is like `at_least`, for a thumbnail that is to fit inside a square.
    """
    format = identify(data)
    if format == "jpeg":
        header = jpeg.read_header(data)
        found, shrink = _probe_jpeg(header), 1
        if at_least:
            shrink = min(found.width // max(at_least[0], 1), found.height // max(at_least[1], 1))
        elif longer_side:
            shrink = max(found.width, found.height) // longer_side
        picture = jpeg.read_pixels(data, header, shrink, rough=bool(longer_side))
    else:
        picture, found = _read(data, format)
    if found.orientation != 1 and format not in _TURNED_BY_READER:
        picture = picture.transpose(_TURNS[found.orientation])
    return picture, found


def decode_values(data: bytes) -> np.ndarray | None:
    """A deep image's own values, upright, or None for an 8-bit image."""
    if (format := identify(data)) == "jpeg":
        return None
    try:
        with opened(data, format) as image:
            orientation, values = probe_opened(image, data, format).orientation, deep.read_values(image, data)
    except ImageError:
        if format == "tiff" and (values := deep.read_unusual_tiff(data)) is not None:
            return values
        if not (bare := _bare_png(data, format)):
            raise
        orientation, values = _png_orientation(data), decode_values(bare)
    return None if values is None else upright_values(values, orientation, format)


def upright_values(values: np.ndarray, orientation: int, format: str = "") -> np.ndarray:
    """Rows of stored pixels as they are displayed, unless the format's reader has seen to that."""
    if format in _TURNED_BY_READER:
        return values
    values = values.swapaxes(0, 1) if orientation > 4 else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _displayed(format: str, size: tuple[int, int], orientation: int) -> Probe:
    width, height = size[::-1] if orientation > 4 else size
    return Probe(format, width, height, orientation, plain=orientation == 1)


def _probe_jpeg(header: jpeg.JpegHeader) -> Probe:
    return _displayed("jpeg", (header.width, header.height), header.orientation)


def probe_opened(image: Image.Image, data: bytes, format: str) -> Probe:
    if format in _TURNED_BY_READER:
        stated = image.info.get("original_orientation") or getattr(image, "tag_v2", {}).get(_ORIENTATION_TAG)
        return Probe(format, *image.size, stated if stated in _TURNS else 1, plain=format != "heif")
    if format == "png":
        return _displayed(format, image.size, _png_orientation(data))
    return _displayed(format, image.size, exif_orientation(image.info.get("exif") or b""))


def _read(data: bytes, format: str, levels: deep.Levels | None = None) -> tuple[Image.Image, Probe]:
    levels = data.levels if isinstance(data, deep.Scaled) else levels
    try:
        with opened(data, format) as image:
            found = probe_opened(image, data, format)
            if (values := deep.read_values(image, data)) is not None:
                return _scaled(values, levels, found, image.info.get("transparency"))
            image.load()
            if format == "png":
                rescale_transparent_color(image, data[_PNG_BITS_AT])
            picture, plain = to_rgb(image)
    except ImageError:
        if format == "tiff" and (values := deep.read_unusual_tiff(data)) is not None:
            return _scaled(values, levels, _displayed(format, (values.shape[1], values.shape[0]), 1))
        if not (bare := _bare_png(data, format)):
            raise
        picture, found = _read(bare, format, levels)
        shown = _displayed(format, picture.size, _png_orientation(data))
        return picture, shown._replace(plain=False, depth=found.depth, low=found.low, high=found.high)
    # The same pixels without the file, so that no metadata can be applied or saved again.
    # `copy`, the public way, adds 6% to the decoding of a PNG photo and 50% to a TIFF's.
    picture = picture._new(picture.im)
    picture.info = {}
    return picture, found._replace(plain=found.plain and plain)


def _scaled(
    values: np.ndarray, levels: deep.Levels | None, found: Probe, transparent: int | None = None
) -> tuple[Image.Image, Probe]:
    low, high = deep.value_range(values)
    picture = deep.to_8_bits(values, levels or deep.levels_for(low, high, floats=values.dtype.kind == "f"))
    if transparent is not None and values.ndim == 2:
        picture.putalpha(Image.fromarray(values != transparent))
    return to_rgb(picture)[0], found._replace(plain=False, depth=values.dtype.name, low=low, high=high)


def _png_orientation(data: bytes) -> int:
    # Pillow finds EXIF that follows the pixels only by decoding them.
    blocks = (data[start + 8 : end] for name, start, end in png_chunks(data) if name == b"eXIf")
    return exif_orientation(next(blocks, b""))


def _bare_png(data: bytes, format: str) -> bytes | None:
    """A PNG without its extra chunks, if it has any. Pillow refuses a good picture for a long or bad one."""
    if format != "png":
        return None
    kept = (data[start:end] for name, start, end in png_chunks(data) if name in _PNG_PICTURE_CHUNKS)
    bare = b"".join([data[:8], *kept])
    return bare if len(bare) < len(data) else None
