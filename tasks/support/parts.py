"""Work that is cut into parts: one stored table for each task."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from shardmill.store.keys import key_of, table_key
from shardmill.store.results import Result
from shardmill.tasks.support.caching import save_unless_cached
from shardmill.tasks.support.state import Run

# Small jobs get small parts, so that a run that is stopped loses little.
_SMALLEST_PART = 128


@dataclass(frozen=True)
class Part:
    """`follows`: it shares a host with the previous part, so on a cluster it must run after it."""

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
    result = save_unless_cached(run, f"parts/{key_of(*map(table_key, tables))}", contents, {}).value
    return [Part(result.only(_file(n)), n, len(tables), len(table)) for n, table in enumerate(tables, 1)]


def cut_into_parts(run: Run, rows: pa.Table, most: int | None = None) -> list[Part]:
    size = min(run.recipe.compute.part_size, max(_SMALLEST_PART, len(rows) // 16), most or len(rows) or 1)
    return store_parts(run, [rows.slice(start, size) for start in range(0, len(rows), size)])


def folders_of(parts: Sequence[Part]) -> list[str]:
    return sorted({part.rows.folder for part in parts})


def _file(number: int) -> str:
    return f"{number:06d}.parquet"
