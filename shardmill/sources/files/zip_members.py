"""A zip's member as a stream. zipfile expands bzip2 and LZMA with no bound on what one read gives."""

import bz2
import copy
import io
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

from shardmill.sources.limits import MAX_DICTIONARY_BYTES

# The packer's version, the length of the properties, lc, lp and pb in one byte, and the dictionary's size.
_LZMA_HEADER = struct.Struct("<4xBI")
_LEAST_DICTIONARY_BYTES = 4096


@contextmanager
def open_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    """Gives no more than the member's declared size, and checks its CRC at the end."""
    if info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with archive.open(info) as content:
            yield content
        return
    if info.compress_type not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        # A newer zipfile may know the method, and not bound it either.
        raise NotImplementedError(f"compression method {info.compress_type} is not supported")
    as_packed = copy.copy(info)
    as_packed.compress_type, as_packed.file_size = zipfile.ZIP_STORED, info.compress_size
    del as_packed.CRC  # it is that of the expanded bytes
    with (
        archive.open(as_packed) as packed,
        bz2.BZ2File(packed) if info.compress_type == zipfile.ZIP_BZIP2 else _lzma(packed, info) as expanded,
    ):
        yield cast(IO[bytes], _Checked(expanded, info))


def is_bad_bzip2(error: OSError) -> bool:
    """bz2 reports bad data as an OSError without a number; a full disk has one."""
    return error.errno is None and "Invalid data" in str(error)


def _lzma(packed: IO[bytes], info: zipfile.ZipInfo) -> lzma.LZMAFile:
    if len(header := packed.read(_LZMA_HEADER.size)) < _LZMA_HEADER.size:
        raise zipfile.BadZipFile("bad header")
    bits, declared = _LZMA_HEADER.unpack(header)
    dictionary = max(min(declared, info.file_size, MAX_DICTIONARY_BYTES), _LEAST_DICTIONARY_BYTES)
    options = {"lc": bits % 9, "lp": bits // 9 % 5, "pb": bits // 45, "dict_size": dictionary}
    return lzma.LZMAFile(packed, format=lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA1, **options}])


class _Checked:
    def __init__(self, expanded: io.BufferedIOBase, info: zipfile.ZipInfo) -> None:
        self._expanded, self._info = expanded, info
        self._left, self._crc = info.file_size, 0

    def read(self, size: int) -> bytes:
        wanted = min(size, self._left)
        try:
            data = self._expanded.read(wanted)
        except OSError as error:
            if is_bad_bzip2(error):
                raise zipfile.BadZipFile(str(error)) from error
            raise
        self._left, self._crc = self._left - len(data), zlib.crc32(data, self._crc)
        if (len(data) < wanted or not self._left) and self._crc != self._info.CRC:
            raise zipfile.BadZipFile(f"Bad CRC-32 for file {self._info.filename!r}")
        return data
