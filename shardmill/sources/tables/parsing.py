"""A table file of any format as Arrow columns. Content decides the format."""

import io
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import InputError
from shardmill.recipe.sources import TableColumns
from shardmill.sources.files.compression import decompressed
from shardmill.sources.files.entries import Entry
from shardmill.sources.limits import Allowance
from shardmill.sources.tables.columns import PROBLEM
from shardmill.sources.tables.delimited import read_delimited
from shardmill.sources.tables.parquet import parquet_errors, read_columns
from shardmill.sources.tables.values import decode_json, json_text, parse_json, records_table
from shardmill.store import files

TABLE_SUFFIX = r"\.(csv|tsv|jsonl|ndjson|parquet)(\.gz)?$"
_PEEK_BYTES = 1024
_COMMENTS = (b"#", b"//", b"```")
_starts_as_json_lines = re.compile(r"((#|//|```).*\n\s*)*\{").match
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def parse_table(data: bytes, name: str, wanted: TableColumns, header: list[str] | None = None) -> pa.Table:
    """Columns under their own names. A row that is wrong says so in the column `columns.PROBLEM`."""
    data = _expanded(data, name)
    if data.startswith(b"PAR1"):
        with parquet_errors(name):
            file = pq.ParquetFile(pa.BufferReader(data))
            own = [column for column in file.schema_arrow.names if not column.startswith("__index_level_")]
            return read_columns(file, own, name, len(data))
    if data.startswith(_SPREADSHEETS):
        raise InputError(f"{name} is a spreadsheet; save it as CSV, and name that file.")
    start = files.to_text(data[:_PEEK_BYTES]).lstrip()
    if start.startswith("[") and start[1:].lstrip().startswith(("{", '"', "]")):
        return records_table(map(_record, parse_json(data, name)), name)
    if _starts_as_json_lines(start):
        return records_table(_json_lines(json_text(data)), name)
    return read_delimited(files.to_text(data), name, wanted, header)


def read_table(entry: Entry, wanted: TableColumns, header: list[str] | None = None) -> pa.Table:
    return parse_table(entry.read(), entry.source, wanted, header)


def _expanded(data: bytes, name: str) -> bytes:
    file = io.BytesIO(data)
    if (stream := decompressed(file)) is file:
        return data
    allowance, chunks = Allowance.of(name, len(data)), []
    try:
        while chunk := stream.read(1 << 24):
            allowance.spend(len(chunk))
            chunks.append(chunk)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{name} can't be decompressed ({error}); fetch or pack it again.") from error
    return b"".join(chunks)


def _json_lines(text: str) -> Iterator[dict[str, Any]]:
    for line in io.BytesIO(text.replace("\r", "\n").encode()):
        line = line.strip().removeprefix(b"\xef\xbb\xbf").removesuffix(b",")
        if line and not line.startswith(_COMMENTS):
            try:
                yield _record(decode_json(line.decode()))
            except (ValueError, RecursionError) as error:
                yield {PROBLEM: f"the line is not valid JSON ({getattr(error, 'msg', 'too large or deep')})"}


def _record(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        return {"path": value}
    return value if isinstance(value, dict) else {PROBLEM: "the row is not a JSON object"}
