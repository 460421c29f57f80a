"""Keys that follow content: equal values give equal keys on any machine."""

import hashlib
import json

import pyarrow as pa
import pyarrow.compute as pc

_ROWS_AT_ONCE = 1 << 17


def key_of(*parts: object) -> str:
    """A key for JSON values."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"), default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def table_key(table: pa.Table) -> str:
    """A key for a table's names and values in order, whatever its chunks, slices and padding."""
    digest = hashlib.sha256()
    for name, column in zip(table.column_names, table.columns, strict=True):
        digest.update(f"{name}\0{len(column)}\0".encode())
        for start in range(0, len(column), _ROWS_AT_ONCE):
            _feed(digest, column.slice(start, _ROWS_AT_ONCE).combine_chunks())
    return digest.hexdigest()[:32]


def _feed(digest: "hashlib._Hash", values: pa.Array) -> None:
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    digest.update(values.is_valid().to_numpy(zero_copy_only=False).tobytes())
    values = values.drop_null()
    kind = values.type
    if not len(values):
        return
    if pa.types.is_struct(kind):
        for field, child in zip(kind, values.flatten(), strict=True):
            digest.update(field.name.encode())
            _feed(digest, child)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        _feed(digest, pc.list_value_length(values).cast(pa.int64()))
        _feed(digest, values.flatten())
    elif pa.types.is_primitive(kind) and not pa.types.is_time(kind):
        digest.update(values.to_numpy(zero_copy_only=False).tobytes())
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        values = values.cast(pa.large_binary())
        _feed(digest, pc.binary_length(values))
        offsets = memoryview(values.buffers()[1]).cast("q")
        start, end = offsets[values.offset], offsets[values.offset + len(values)]
        if end > start:
            digest.update(values.buffers()[2][start:end])
    else:
        digest.update(repr(values.to_pylist()).encode())
