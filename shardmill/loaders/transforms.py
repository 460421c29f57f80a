"""Calling the user's transform."""

from collections.abc import Callable
from typing import Any

from PIL import Image

Transform = Callable[[Image.Image], Any]


def apply_transform(transform: Callable[..., Any], *arguments: Any, sample: object) -> Any:
    """A StopIteration becomes an error, since every loop above would take it for the end of the epoch."""
    try:
        return transform(*arguments)
    except StopIteration as error:
        raise RuntimeError(f"The transform raised StopIteration at sample {sample}.") from error
