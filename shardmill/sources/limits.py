"""Limits on containers and annotation files, set above what real data needs."""

from dataclasses import dataclass

from shardmill.errors import InputError

MAX_EXPANSION = 100
# Paths that differ only in a number shrink to almost nothing in Parquet.
MAX_PARQUET_EXPANSION = 1_000
FREE_EXPANSION_BYTES = 256 << 20
MAX_NESTING = 3
MAX_MEMBERS = 50_000_000
MAX_HEADER_BYTES = 16 << 20
MAX_DICTIONARY_BYTES = 256 << 20
MAX_PARSED_BYTES = 8 << 30
MAX_SHARD_NAMES = 1_000_000
MAX_MASK_PIXELS = 1 << 28
MAX_COLUMNS = 5_000
MAX_SPLITS = 1_000
FREE_BLANKS = 10_000_000
MAX_BLANKS_A_ROW = 200


@dataclass
class Allowance:
    """The bytes that a compressed file, with all the archives inside it, may still expand to."""

    archive: str
    left: int
    times: int

    @classmethod
    def of(cls, archive: str, size: int, times: int = MAX_EXPANSION) -> "Allowance":
        return cls(archive, times * size + FREE_EXPANSION_BYTES, times)

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise InputError(
                f"{self.archive} exceeds the limit on expansion ({self.times:,} times its size, plus "
                f"{FREE_EXPANSION_BYTES >> 20} MiB); if you trust it, unpack it or save it uncompressed."
            )


@dataclass
class Blanks:
    """Counts the cells that a table's rows leave out. They cost nothing in the file, and memory here."""

    table: str
    count: int = 0

    def add(self, cells: int, rows: int) -> None:
        self.count += cells
        if self.count > FREE_BLANKS + MAX_BLANKS_A_ROW * rows:
            raise InputError(
                f"{self.table} exceeds the limit on cells that rows leave out ({MAX_BLANKS_A_ROW} a row); "
                "remove the columns that few rows have."
            )


def check_columns(table: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"{table} exceeds the limit of {MAX_COLUMNS:,} columns; remove those that you don't need."
        )
