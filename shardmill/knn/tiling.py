"""Cuts a search into tiles that fit the devices' memory, and multiplies them."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from shardmill.knn.codes import ROW_MULTIPLE, padded_rows
from shardmill.knn.shortlists import Block, Shortlist
from shardmill.samples.blocks import blocks

# Larger tiles would need 64-bit indices.
MOST_PAIRS = 1 << 30
# A tile takes 4 bytes a pair, and up to 14 with its temporaries.
_FREE_BYTES_A_PAIR = 32
# The host holds two strips' shortlists at a time.
_MOST_ENTRIES = 1 << 24
# With this many queries, reading the base codes costs little beside writing the tile.
_ENOUGH_QUERIES = 4096
# Tiles on the diagonal gain nothing from symmetry, and small ones leave a GPU idle.
_FEWEST_BLOCKS = 6
_SMALLEST_BLOCK = 8192
# A waiting shortlist has up to twice its length in keys and positions.
_LIST_BYTES_AN_ENTRY = 2 * 8


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """cuBLAS wants int8 in this layout, with over 16 rows, and the other sizes a multiple of 8."""
    return torch._int_mm(left, right.T) if left.dtype == torch.int8 else left @ right.T


class Tiling:
    """Each device has a shard of the base codes and `free` bytes. Queries visit every shard."""

    def __init__(self, shards: Sequence[Block], length: int, guess: bool, free: int) -> None:
        total, largest = sum(len(shard.values) for shard in shards), len(shards[0].values)
        self._shards, self._length, self._total = shards, length, total if guess else None
        self._pairs = min(MOST_PAIRS, free // _FREE_BYTES_A_PAIR)
        self._wide = self._blocks(self._pairs // _ENOUGH_QUERIES)
        self._side = min(math.isqrt(self._pairs), max(total // _FEWEST_BLOCKS, _SMALLEST_BLOCK))
        self.queries_at_once = self._rows_beside(len(self._wide[0].values))
        self.holds_every_list = largest * length * _LIST_BYTES_AN_ENTRY <= free / 4

    def against(self, values: torch.Tensor, scales: torch.Tensor) -> Shortlist:
        """The shortlists of up to `queries_at_once` queries."""
        devices = {shard.values.device for shard in self._shards}
        queries = {device: values.to(device) for device in devices}
        found = {device: self._shortlist(scales.to(device)) for device in devices}
        for base in self._wide:
            found[base.values.device].offer(product(queries[base.values.device], base.values), base)
        return _joined(*found.values())

    def mutually(self) -> Iterator[tuple[Block, Shortlist]]:
        """Each block of the base with its shortlists. A tile serves its rows and its columns."""
        todo = self._blocks(min(self._side, self._rows_beside(self._side)))
        waiting = {block.start: self._shortlist(block.scales) for block in todo}
        while todo:
            queries = {device: todo[0].to(device) for device in {base.values.device for base in todo}}
            found = {device: self._shortlist(block.scales) for device, block in queries.items()}
            found[todo[0].values.device] = waiting.pop(todo[0].start)
            for base in todo:
                rows = queries[base.values.device]
                dots = product(rows.values, base.values)
                found[base.values.device].offer(dots, base)
                if base.start != rows.start:
                    waiting[base.start].offer(dots.T, rows)
                del dots  # Its memory serves the next tile.
            yield todo.pop(0), _joined(*found.values())

    def _shortlist(self, scales: torch.Tensor) -> Shortlist:
        return Shortlist(scales, self._length, self._total)

    def _rows_beside(self, columns: int) -> int:
        most = min(self._pairs // max(columns, 8 * self._length), _MOST_ENTRIES // self._length)
        return max(1, most // ROW_MULTIPLE) * ROW_MULTIPLE

    def _blocks(self, most: int) -> list[Block]:
        """Even blocks of about `most` rows at most, from each device in turn."""

        def cut(shard: Block) -> list[Block]:
            count = len(shard.values)
            pieces = -(-count // padded_rows(max(1, most)))
            return [shard.part(rows) for rows in blocks(count, padded_rows(-(-count // pieces)))]

        turns = itertools.zip_longest(*map(cut, self._shards))
        return [block for turn in turns for block in turn if block is not None]


def _joined(first: Shortlist, *others: Shortlist) -> Shortlist:
    for other in others:
        first.absorb(other)
    return first
