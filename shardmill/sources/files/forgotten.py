"""Looking through an archive, a Parquet file or a CIFAR batch for an image that was taken down.

The store keeps no such file, only the other images in it.
"""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedIOBase
from typing import IO, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardmill.errors import InputError
from shardmill.sources.files.archives import index_archive, is_archive, is_archive_name
from shardmill.sources.files.entries import Entry, from_table
from shardmill.sources.limits import MAX_NESTING, MAX_PARSED_BYTES, Allowance
from shardmill.sources.readers.cifar_batches import BATCH_NAME, as_png, parse_cifar_batch
from shardmill.sources.tables.parquet import holds_bytes, parquet_errors

_PARQUET = b"PAR1"
_IMAGES_AT_ONCE = 32
_may_be_a_batch = re.compile(rf"(?i){BATCH_NAME}|\.bin$").search


def may_hold_rows(name: str, head: bytes) -> bool:
    """Whether a file that starts so may have an image in each row."""
    return head.startswith(_PARQUET) or bool(_may_be_a_batch(name))


def rows_hold(name: str, file: IO[bytes], sha256s: frozenset[str]) -> bool:
    """Whether a Parquet file or a CIFAR batch has one of these images. Its reader reports a corrupt one."""
    with suppress(InputError):
        return any(hashlib.sha256(image).hexdigest() in sha256s for image in _images(name, file))
    return False


def file_holds(entry: Entry, sha256s: frozenset[str]) -> bool:
    """Whether a whole file on this machine has one of these images, at any depth."""
    if is_archive(entry):
        return _archive_holds(entry, sha256s, Allowance.of(entry.source, entry.length or 0), 1)
    with entry.open() as file:
        return rows_hold(entry.name, file, sha256s)


def _archive_holds(archive: Entry, sha256s: frozenset[str], allowance: Allowance, depth: int) -> bool:
    found = False

    def member_holds(name: str, content: IO[bytes]) -> bool:
        head = content.read(len(_PARQUET))
        if not (is_archive_name(name) or may_hold_rows(name, head)):
            digest = hashlib.file_digest(cast(BufferedIOBase, content), lambda: hashlib.sha256(head))
            return digest.hexdigest() in sha256s
        with tempfile.NamedTemporaryFile(prefix="shardmill-") as copy:
            copy.write(head)
            shutil.copyfileobj(content, copy)
            copy.flush()
            if not is_archive_name(name):
                return rows_hold(name, copy, sha256s)
            nested = Entry(name, name, copy.name, None, copy.tell())
            return depth < MAX_NESTING and _archive_holds(nested, sha256s, allowance, depth + 1)

    def look(name: str, content: IO[bytes]) -> tuple[str, int, int]:
        nonlocal found
        found = found or member_holds(name, content)
        return "", 0, 0

    with suppress(InputError):
        for member in from_table(index_archive(archive, look, allowance).samples):
            if not found and member.uri is None and member.offset is not None:
                with member._replace(uri=archive.uri).open() as content:
                    look(member.key, content)
    return found


def _images(name: str, file: IO[bytes]) -> Iterator[bytes]:
    size = file.seek(0, 2)
    file.seek(0)
    if file.read(len(_PARQUET)) == _PARQUET:
        allowance = Allowance.of(name, size)
        with parquet_errors(name):
            parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names = [field.name for field in parquet.schema_arrow if holds_bytes(field.type)]
            for batch in (
                parquet.iter_batches(_IMAGES_AT_ONCE, columns=names, use_threads=False) if names else ()
            ):
                allowance.spend(batch.get_total_buffer_size())
                for column in batch.columns:
                    values = pc.struct_field(column, "bytes") if pa.types.is_struct(column.type) else column
                    yield from filter(None, values.to_pylist())
    elif _may_be_a_batch(name) and size <= MAX_PARSED_BYTES:
        file.seek(0)
        yield from map(as_png, parse_cifar_batch(file.read(), name).pixels)
