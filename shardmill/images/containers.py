"""The blocks inside JPEG, PNG and WebP files, and the orientation inside EXIF."""

import re
import struct
from collections.abc import Iterator

EXIF_PREFIX = b"Exif\0\0"
APP1, START_OF_SCAN, END_OF_IMAGE = 0xE1, 0xDA, 0xD9
# Searching for this steps over fill bytes, junk, and a scan's data with its restart markers.
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_ORIENTATION_TAG, _SHORT, _LONG = 0x0112, 3, 4


def jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker, start and end, to the end of the first picture. Its content is at start + 4."""
    end = 2
    while found := _JPEG_MARKER.search(data, end):
        start = found.start()
        marker = data[start + 1]
        if marker == END_OF_IMAGE:
            yield marker, start, start + 2
            return
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        yield marker, start, end


def png_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's name, start and end. Its content is from start + 8 to end - 4."""
    start, name = 8, b""
    while name != b"IEND" and start + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, start)
        yield name, start, start + 12 + length
        start += 12 + length


def webp_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's name, start and padded end. Its content is at start + 8."""
    start, last = 12, min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while start + 8 <= last:
        name, length = struct.unpack_from("<4sI", data, start)
        end = start + 8 + length + length % 2
        yield name, start, end
        start = end


def exif_orientation(exif: bytes) -> int:
    """The orientation, 1 to 8. It is 1 when absent or broken, whatever else in the EXIF is wrong."""
    exif = exif.removeprefix(EXIF_PREFIX)
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (entries,) = struct.unpack_from(order + "H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == _LONG else "H"), exif, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def orientation_exif(orientation: int) -> bytes:
    """EXIF that holds the orientation and nothing else."""
    return struct.pack(">2sHIHHHIHHI", b"MM", 42, 8, 1, _ORIENTATION_TAG, _SHORT, 1, orientation, 0, 0)
