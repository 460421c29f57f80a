"""Finding the passwords and signatures of URLs in tables and files, so that the store keeps none."""

import lzma
import zlib
from collections.abc import Iterable
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardmill.errors import InputError
from shardmill.samples.schema import with_columns
from shardmill.sources.files.compression import decompressed, is_compressed
from shardmill.sources.files.entries import each
from shardmill.sources.limits import Allowance
from shardmill.sources.tables.columns import TEXT_TYPES
from shardmill.sources.tables.parquet import parquet_errors, read_columns
from shardmill.sources.tables.values import redacted
from shardmill.store import files

HEAD_BYTES = 2048
_CHUNK_BYTES = 1 << 22
_LONGEST_URL = 1 << 14
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)  # a map is a list too
_CONTROLS = bytes(range(1, 9))
_UTF_16_MARKS = (b"\xff\xfe", b"\xfe\xff")


def without_secrets(table: pa.Table, names: Iterable[str]) -> pa.Table:
    """The table with these columns redacted, at any depth."""
    secret = [name for name in names if any(map(_holds_a_secret, table[name].chunks))]
    return with_columns(table, {name: _redacted(table[name]) for name in secret})


def _redacted(column: pa.ChunkedArray) -> pa.Array:
    if column.type == pa.string():
        return redacted(column)
    return pa.array(map(files.redact_within, each(column)), column.type)


def _holds_a_secret(values: pa.Array) -> bool:
    if values.type in TEXT_TYPES:
        if values.null_count == len(values):
            return False
        texts = values.cast(pa.large_string())
        suspects = texts.filter(pc.match_substring_regex(texts, files.HAS_SECRET))
        unmasked = pc.replace_substring(suspects, "=***", "")
        return bool(pc.match_substring_regex(unmasked, files.HAS_SECRET).true_count)
    if pa.types.is_struct(values.type):
        return any(map(_holds_a_secret, values.flatten()))
    if pa.types.is_dictionary(values.type):
        return _holds_a_secret(values.dictionary)
    return isinstance(values, _LISTS) and _holds_a_secret(values.values)


def can_hold_urls(head: bytes) -> bool:
    """Whether a file that starts so is text, Parquet, or either one compressed."""
    is_text = len(head.translate(None, _CONTROLS)) == len(head) or head.startswith(_UTF_16_MARKS)
    return is_text or head.startswith(b"PAR1") or is_compressed(head)


def file_holds_a_secret(file: IO[bytes]) -> bool:
    """Also true of a file that can't be looked through."""
    size = file.seek(0, 2)
    file.seek(0)
    try:
        stream, allowance = decompressed(file), Allowance.of("", size)
        chunk = stream.read(_CHUNK_BYTES)
        if chunk.startswith(b"PAR1"):
            return stream is not file or _parquet_holds_a_secret(file, size)
        before = b""
        while chunk:
            allowance.spend(len(chunk))
            if _text_holds_a_secret(before + chunk):
                return True
            before, chunk = chunk[-_LONGEST_URL:], stream.read(_CHUNK_BYTES)
    except (InputError, OSError, EOFError, zlib.error, lzma.LZMAError):
        return True
    return False


def _text_holds_a_secret(data: bytes) -> bool:
    # Dropping these bytes reads UTF-16, and JSON's escaped slashes.
    data = data.translate(None, b"\0\\")
    if b"://" not in data or not (b"=" in data or b"@" in data):
        return False
    data = data.replace(b"u0026", b"&").replace(b"&amp;", b"&")
    if (
        len(data) < HEAD_BYTES
    ):  # Arrow compiles the pattern in each call, which costs more than a sidecar does
        return files.redact(text := data.decode("latin-1")) != text
    return bool(pc.match_substring_regex(pa.scalar(data), files.HAS_SECRET).as_py())


def _parquet_holds_a_secret(file: IO[bytes], size: int) -> bool:
    with parquet_errors(""):
        parquet = pq.ParquetFile(file)
        names = [field.name for field in parquet.schema_arrow if "binary" not in str(field.type)]
        table = read_columns(parquet, names, "", size)
    return any(_holds_a_secret(chunk) for column in table.columns for chunk in column.chunks)
