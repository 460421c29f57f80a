"""Limits on containers and annotation files, set above what real data needs."""

from dataclasses import dataclass

from shardmill.errors import InputError

MAX_EXPANSION = 100
FREE_EXPANSION_BYTES = 256 << 20
MAX_NESTING = 3
MAX_MEMBERS = 50_000_000
MAX_HEADER_BYTES = 16 << 20
MAX_PARSED_BYTES = 8 << 30
MAX_SHARD_NAMES = 1_000_000
MAX_MASK_PIXELS = 1 << 30


@dataclass
class Allowance:
    """The bytes that an archive, with all the archives inside it, may still expand to."""

    archive: str
    left: int

    @classmethod
    def of(cls, archive: str, size: int) -> "Allowance":
        return cls(archive, MAX_EXPANSION * size + FREE_EXPANSION_BYTES)

    def spend(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise InputError(
                f"{self.archive} passes the limit on archive expansion ({MAX_EXPANSION} times its size, plus "
                f"{FREE_EXPANSION_BYTES >> 20} MiB); if you trust it, unpack it and name the folder."
            )
