"""What the decoder refuses, and the error that says so."""

from shardmill.errors import InputError

# Above a 200-megapixel phone photo, and above the same picture as an uncompressed TIFF.
MAX_PIXELS = 210_000_000
MAX_FILE_BYTES = 1_000_000_000


class ImageError(InputError):
    """Bytes that give no picture. The message is the reason that a failed sample records."""


def check_pixels(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise ImageError("does not decode: its header gives it no pixels")
    if width * height > MAX_PIXELS:
        raise ImageError(f"is {width}x{height} pixels, over the limit of {MAX_PIXELS:,} pixels")


def check_file_bytes(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ImageError(f"is {size:,} bytes, over the limit of {MAX_FILE_BYTES:,} bytes a file")
