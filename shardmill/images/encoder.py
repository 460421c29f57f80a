"""New bytes for an image: encoded afresh, or the same pixels without their metadata."""

import io
import struct
import zlib
from typing import Literal

from PIL import Image

from shardmill.images import containers, deep
from shardmill.images.decoder import decode, decode_values, probe
from shardmill.images.limits import ImageError
from shardmill.images.plugins import identify

_LONGEST_SIDE = {"jpeg": 65_500, "webp": 16_383}
_COMMENT = 0xFE
# Of a JPEG's application segments, those that say what its colours mean.
_JPEG_COLOR_SEGMENTS = {0xE2: b"ICC_PROFILE\0", 0xEE: b"Adobe"}
_PNG_KEPT = (
    *(b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT"),
    *(b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"sBIT"),
)
_WEBP_KEPT = (b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF", b"ICCP")
_WEBP_HAS_EXIF, _WEBP_HAS_XMP = 0x08, 0x04


def reencode(
    data: bytes,
    *,
    size: tuple[int, int] | None = None,
    format: Literal["jpeg", "png", "webp", "tiff"] = "jpeg",
    quality: int = 95,
) -> bytes:
    """The upright RGB picture with no metadata, resized to `size` (width, height) if given.

    A deep image keeps its depth as a PNG or a TIFF. It becomes a TIFF if no PNG can hold its values.
    """
    if format in ("png", "tiff") and not probe(data).plain and (values := decode_values(data)) is not None:
        return deep.encode_values(values, size, format if values.dtype == "uint16" else "tiff")
    picture = decode(data, at_least=size)
    if size and size != picture.size:
        picture = picture.resize(size, Image.Resampling.BICUBIC)
    if format in _LONGEST_SIDE and max(picture.size) > _LONGEST_SIDE[format]:
        raise ImageError(f"is over {format.upper()}'s limit of {_LONGEST_SIDE[format]:,} pixels a side")
    encoded = io.BytesIO()
    picture.save(encoded, format, quality=quality)
    return encoded.getvalue()


def strip_metadata(data: bytes) -> bytes:
    """The same picture without GPS, EXIF, XMP, comments or anything that trails it.

    JPEG, PNG and WebP keep their compressed pixels, colour profile and orientation. The rest become PNG.
    """
    strip = {"jpeg": _strip_jpeg, "png": _strip_png, "webp": _strip_webp}.get(identify(data))
    return strip(data) if strip else reencode(data, format="png")


def _minimal_exif(orientation: int) -> bytes:
    return containers.orientation_exif(orientation) if orientation != 1 else b""


def _jpeg_segment(marker: int, content: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def _strip_jpeg(data: bytes) -> bytes:
    jfif, kept, scan = b"", [], None
    for marker, start, end in containers.jpeg_segments(data):
        if scan is not None:
            kept.append(data[scan:start])
        scan = end if marker == containers.START_OF_SCAN else None
        if marker == 0xE0 and data.startswith(b"JFIF\0", start + 4):
            jfif = _jpeg_segment(marker, data[start + 4 : start + 16] + b"\0\0")  # without its thumbnail
        elif not (0xE0 <= marker <= 0xEF or marker == _COMMENT) or (
            marker in _JPEG_COLOR_SEGMENTS and data.startswith(_JPEG_COLOR_SEGMENTS[marker], start + 4)
        ):
            kept.append(data[start:end])
    if scan is not None:
        kept.append(data[scan:])
    exif = _minimal_exif(probe(data).orientation)
    rotation = exif and _jpeg_segment(containers.APP1, containers.EXIF_PREFIX + exif)
    return b"".join([data[:2], jfif, rotation, *kept])


def _strip_png(data: bytes) -> bytes:
    kept, exif = [], b""
    for name, start, end in containers.png_chunks(data):
        if name in _PNG_KEPT:
            kept.append(data[start:end])
        elif name == b"eXIf":
            exif = exif or data[start + 8 : end]
    if exif := _minimal_exif(containers.exif_orientation(exif)):
        kept.insert(1, len(exif).to_bytes(4) + b"eXIf" + exif + zlib.crc32(b"eXIf" + exif).to_bytes(4))
    return b"".join([data[:8], *kept])


def _strip_webp(data: bytes) -> bytes:
    exif = _minimal_exif(probe(data).orientation)
    body = bytearray().join(data[a:b] for name, a, b in containers.webp_chunks(data) if name in _WEBP_KEPT)
    if body.startswith(b"VP8X"):
        body[8] &= ~(_WEBP_HAS_EXIF | _WEBP_HAS_XMP)
        if exif:
            body[8] |= _WEBP_HAS_EXIF
            body += struct.pack("<4sI", b"EXIF", len(exif)) + exif
    return struct.pack("<4sI4s", b"RIFF", len(body) + 4, b"WEBP") + bytes(body)
