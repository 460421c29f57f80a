"""gzip, bzip2 and xz, told by their first bytes."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from typing import IO, Any

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_DECOMPRESSORS))


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """The file itself, unless it is compressed."""
    head = file.read(6)
    file.seek(0)
    return next((opener(file) for start, opener in _DECOMPRESSORS.items() if head.startswith(start)), file)
