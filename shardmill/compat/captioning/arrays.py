"""Arrays from the bytes of .npy and .npz files, three times as fast as numpy.load and without the GIL."""

import functools
import io
import math
import struct
import zipfile

import deflate
import numpy as np

# What damaged bytes can raise.
CORRUPTION = (
    ValueError,
    EOFError,
    NotImplementedError,
    struct.error,
    zipfile.BadZipFile,
    deflate.DeflateError,
)

_LOCAL_HEADER = struct.Struct("<26xHH")
_BEST_DEFLATE_RATIO = 1032


def from_npy(data: bytes | bytearray | memoryview) -> np.ndarray:
    """A view of the bytes, so it is read-only if they are."""
    (major,) = struct.unpack_from("6xB", data)
    length_field = struct.Struct("<8xH" if major == 1 else "<8xI")
    start = length_field.size + length_field.unpack_from(data)[0]
    shape, fortran_order, dtype = _parse_header(bytes(data[:start]))
    return np.frombuffer(data, dtype, math.prod(shape), start).reshape(
        shape, order="F" if fortran_order else "C"
    )


def from_npz(data: bytes) -> np.ndarray:
    """The array `feat`, else `z`, which the published features of COCO's test set use."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {member.filename: member for member in archive.infolist()}
    member = members.get("feat.npy") or members.get("z.npy")
    if member is None:
        raise ValueError("it has no array named feat or z")
    start = (
        member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(data, member.header_offset))
    )
    content: memoryview | bytearray = memoryview(data)[start : start + member.compress_size]
    if member.compress_type == zipfile.ZIP_DEFLATED and member.file_size <= _BEST_DEFLATE_RATIO * len(
        content
    ):
        content = deflate.deflate_decompress(content, member.file_size)
    if deflate.crc32(content) != member.CRC:
        raise ValueError("it fails its checksum")
    return from_npy(content)


@functools.lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    file = io.BytesIO(header)
    first = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    try:
        shape, fortran_order, dtype = read(file)
    except Exception as error:  # NumPy lets its tokeniser's own errors through.
        raise ValueError("its header does not parse") from error
    if dtype.kind not in "fiu":
        raise ValueError(f"it holds {dtype} values, not numbers")
    return shape, fortran_order, dtype
