"""Keeping Pillow's complaints about odd files off the terminal, and only for as long as one is read."""

import ctypes
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from PIL import Image

_thread = threading.local()
_tiff_lock = threading.Lock()
# One entry for each TIFF being read. The first is the handler to put back.
_tiff_handlers: list[int | None] = []


class _MatchesQuietThreads(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return getattr(_thread, "quiet", False)


class _QuietThreadWarning(Warning, metaclass=_MatchesQuietThreads):
    """As a filter's category, it matches any warning of a thread that is in `no_warnings`."""


@contextmanager
def no_warnings() -> Iterator[None]:
    """Ignore this thread's warnings. `warnings.catch_warnings` would act on every thread."""
    if not warnings.filters or warnings.filters[0][2] is not _QuietThreadWarning:
        warnings.simplefilter("ignore", _QuietThreadWarning)
    _thread.quiet = True
    try:
        yield
    finally:
        _thread.quiet = False


@functools.cache
def _tiff_handler_setter() -> Callable[[int | None], int | None]:
    try:
        setter = ctypes.CDLL(Image.core.__file__).TIFFSetErrorHandler
    except (AttributeError, OSError):  # Some builds of Pillow don't export it.
        return lambda handler: None
    setter.argtypes, setter.restype = [ctypes.c_void_p], ctypes.c_void_p
    return setter


@contextmanager
def no_libtiff_messages() -> Iterator[None]:
    """libtiff prints its errors itself, and Pillow has no switch for that."""
    with _tiff_lock:
        _tiff_handlers.append(_tiff_handler_setter()(None))
    try:
        yield
    finally:
        with _tiff_lock:
            _tiff_handler_setter()(_tiff_handlers.pop())
