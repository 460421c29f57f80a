"""Work that is cut into parts: one stored table for each task."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from shardmill.store.keys import key_of, table_key
from shardmill.store.results import Result
from shardmill.tasks.support.caching import Run, stored


@dataclass(frozen=True)
class Part:
    """One that `follows` downloads from a host that the part before it also does."""

    rows: Result
    number: int
    of: int
    size: int
    follows: bool = False

    def __str__(self) -> str:
        return f"part {self.number} of {self.of}"

    def table(self) -> pa.Table:
        return self.rows.table(_file(self.number))


def store_parts(run: Run, tables: Sequence[pa.Table]) -> list[Part]:
    if not tables:
        return []
    contents = {_file(number): table for number, table in enumerate(tables, 1)}
    result, _ = stored(run, f"parts/{key_of(*map(table_key, tables))}", contents, {})
    return [Part(result.only(_file(n)), n, len(tables), len(table)) for n, table in enumerate(tables, 1)]


def folders_of(parts: Sequence[Part]) -> list[str]:
    return sorted({part.rows.folder for part in parts})


def _file(number: int) -> str:
    return f"{number:06d}.parquet"
