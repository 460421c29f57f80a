"""JPEG, straight through Pillow's codec. `Image.open` takes half as long again for a picture of 32 px."""

import struct
from typing import NamedTuple

from PIL import Image

from shardmill.images.containers import APP1, EXIF_PREFIX, START_OF_SCAN, exif_orientation, jpeg_segments
from shardmill.images.limits import ImageError, check_pixels

_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_LOSSLESS_FRAME = 0xC3
# By the number of components. Four are stored inverted, as Adobe's programs write them.
_MODES = {1: ("L", "L"), 3: ("RGB", "RGB"), 4: ("CMYK", "CMYK;I")}


class JpegHeader(NamedTuple):
    width: int  # as stored
    height: int
    components: int
    orientation: int
    scalable: bool


def read_header(data: bytes) -> JpegHeader:
    frame, orientation = None, 0
    for marker, start, end in jpeg_segments(data):
        if marker == APP1 and not orientation and data.startswith(EXIF_PREFIX, start + 4):
            orientation = exif_orientation(data[start + 4 : end])
        elif marker in _FRAMES and not frame and start + 10 <= len(data):
            frame = (marker, *struct.unpack_from(">BHHB", data, start + 4))
        elif marker == START_OF_SCAN and frame:
            kind, bits, height, width, components = frame
            if bits != 8 or components not in _MODES:
                raise ImageError(
                    f"does not decode: a JPEG of {components} {bits}-bit channels is not supported"
                )
            check_pixels(width, height)
            return JpegHeader(width, height, components, orientation or 1, kind != _LOSSLESS_FRAME)
    raise ImageError("does not decode: the JPEG header is truncated or damaged")


def read_pixels(data: bytes, header: JpegHeader, shrink: int, *, rough: bool) -> Image.Image:
    """The RGB picture as stored, at a half, a quarter or an eighth of its size where `shrink` allows.

    `rough` spares a reduced picture the smoothing of its colours. Its brightness is the same.
    """
    scale = next((scale for scale in (8, 4, 2) if scale <= shrink and header.scalable), 1)
    mode, raw_mode = _MODES[header.components]
    picture = Image.new(mode, (-(-header.width // scale), -(-header.height // scale)), None)
    try:
        picture.frombytes(data, "jpeg", raw_mode, "", scale, rough and scale > 1)
    except ValueError as error:
        raise ImageError("does not decode: the JPEG data is truncated or damaged") from error
    return picture if mode == "RGB" else picture.convert("RGB")
