"""What is worked out on first use, when many requests ask at once."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def once(compute: Callable[[], T]) -> Callable[[], T]:
    """The first caller computes, and the others wait for it. After an error, the next one tries again."""
    lock, cached = threading.Lock(), functools.cache(compute)

    def get() -> T:
        with lock:
            return cached()

    return get
