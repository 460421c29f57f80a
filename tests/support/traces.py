"""Searching every byte of a store for what is left of an image."""

import base64
import io
import re
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.images.measures import measure
from shardmill.store.objects import Store
from shardmill.store.walking import objects_under


def picture_traces(data):
    """A stretch of the file and of each thumbnail, past the headers that all pictures share."""
    (measured,) = measure([data])
    return {
        name: whole[-70:-6]
        for name, whole in (("file", data), *((kind, measured[kind]) for kind in ("gray", "preview")))
    }


def vector_traces(vector):
    return {f"vector as {kind}": np.asarray(vector, kind).tobytes() for kind in ("<f2", "<f4", "<f8")}


def find_traces(store, traces):
    """The paths that hold each trace, plainly or inside base64, Parquet or a zip."""
    found = {}
    for path, _ in objects_under(str(store)):
        pieces = list(_decoded(Store(str(store)).read(path)))
        for name, trace in traces.items():
            if any(trace in piece for piece in pieces):
                found.setdefault(name, set()).add(path)
    return found


def _decoded(data):
    yield data
    yield from map(base64.b64decode, re.findall(rb"base64,([A-Za-z0-9+/=]+)", data))
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        table = pq.ParquetFile(pa.BufferReader(data)).read()
        chunks = (chunk for column in table.columns for chunk in column.chunks)
        yield from (buffer.to_pybytes() for chunk in chunks for buffer in chunk.buffers() if buffer)
    elif zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            yield from map(archive.read, archive.namelist())
