"""The one decoder: any supported image's bytes to the upright RGB picture that a viewer shows."""

import io

from PIL import Image, ImageOps

from shardmill.errors import InputError


class ImageError(InputError):
    """Bytes that give no picture. The message is the reason that a failed sample records."""


def decode(data: bytes, *, at_least: tuple[int, int] | None = None) -> Image.Image:
    """Decode to 8-bit RGB, as displayed.

    With `at_least` (width, height), the picture may come at a reduced scale no smaller than that.
    """
    try:
        with Image.open(io.BytesIO(data)) as image:
            if at_least:
                image.draft("RGB", (max(at_least), max(at_least)))
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError) as error:
        raise ImageError(f"does not decode: {error}") from error
