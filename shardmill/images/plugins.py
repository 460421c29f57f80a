"""Which format some bytes are, and Pillow's reader for it. No other reader ever sees them."""

import importlib
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageFile

from shardmill.images.limits import ImageError, check_file_bytes, check_pixels

# Each format's first bytes, and its reader. Naming the class leaves Pillow's registry as it is.
_FORMATS = {
    "jpeg": (rb"\xff\xd8\xff", "PIL.JpegImagePlugin.JpegImageFile"),
    "png": (rb"\x89PNG\r\n\x1a\n", "PIL.PngImagePlugin.PngImageFile"),
    "webp": (rb"RIFF....WEBP", "PIL.WebPImagePlugin.WebPImageFile"),
    "gif": (rb"GIF8[79]a", "PIL.GifImagePlugin.GifImageFile"),
    "bmp": (rb"BM", "PIL.BmpImagePlugin.BmpImageFile"),
    "tiff": (rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin.TiffImageFile"),
    "avif": (rb"....ftyp(?:....){0,8}?avi[fs]", "PIL.AvifImagePlugin.AvifImageFile"),
    "heif": (rb"....ftyp(?:he[iv][cxms]|m[is]f1)", "pillow_heif.HeifImageFile"),
    "jpeg2000": (rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", "PIL.Jpeg2KImagePlugin.Jpeg2KImageFile"),
    "ppm": (rb"P[1-6]\s", "PIL.PpmImagePlugin.PpmImageFile"),
}
_SIGNATURES = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), start) for name, (start, _) in _FORMATS.items()), re.DOTALL
)
_PILLOW = r"PIL\.|pillow_heif"
_MARKUP = re.compile(rb"(?:\xef\xbb\xbf)?\s*<")


def identify(data: bytes) -> str:
    check_file_bytes(len(data))
    if (found := _SIGNATURES.match(data)) and found.lastgroup:
        return found.lastgroup
    if not data:
        raise ImageError("does not decode: the file is empty")
    if _MARKUP.match(data):
        raise ImageError("does not decode: it is a web page or XML, not an image")
    if data.startswith(b"version https://git-lfs"):
        raise ImageError("does not decode: it is a Git LFS pointer; fetch the image with `git lfs pull`")
    raise ImageError("does not decode: it is not an image in a supported format")


def _ignore_pillow_warnings() -> None:
    """`catch_warnings` is unsafe on threads. The filter goes first, or `-W error` would fail odd files."""
    if not warnings.filters or getattr(warnings.filters[0][3], "pattern", None) != _PILLOW:
        warnings.filterwarnings("ignore", module=_PILLOW)


@contextmanager
def opened(data: bytes, format: str) -> Iterator[ImageFile.ImageFile]:
    """The image, not yet loaded. Inside the block, any failure is an ImageError."""
    module, name = _FORMATS[format][1].rsplit(".", 1)
    reader = getattr(importlib.import_module(module), name)
    _ignore_pillow_warnings()
    try:
        image = reader(io.BytesIO(data))
        check_pixels(*image.size)
        yield image
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise ImageError(f"is over the limit of {limit:,} pixels for {format.upper()}") from error
    except Exception as error:  # A reader can fail in any way on damaged bytes.
        detail = " ".join(str(error).split())[:120] or type(error).__name__
        raise ImageError(f"does not decode as {format.upper()}: {detail}") from error
