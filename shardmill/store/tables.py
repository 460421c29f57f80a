"""Tables to and from Parquet bytes, with checksums."""

import pyarrow as pa
import pyarrow.parquet as pq

_WORTH_THREADS_BYTES = 1 << 20


def to_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    # One chunk, so that the bytes don't depend on how the table was put together.
    pq.write_table(table.combine_chunks(), sink, compression="zstd", write_page_checksum=True)
    return bytes(sink.getvalue())


def from_parquet(data: bytes, columns: list[str] | None = None) -> pa.Table:
    file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True, pre_buffer=False)
    return file.read(columns, use_threads=len(data) > _WORTH_THREADS_BYTES)
