"""Reduces tiles of dot products to each query's shortlist, in device-neutral torch.

A tile is written once and read once, by a maximum over each group of base rows. The rows of a group share a
scale and an offset, so its largest product gives its lowest key:

    key = offset − 2 · query's scale · group's scale · product

Only the best groups are then opened. No shape depends on a value, so the host never waits for the device.
"""

import math
from typing import NamedTuple

import torch


class Block(NamedTuple):
    """Codes from position `start`, with a scale for each row and an offset for each group."""

    values: torch.Tensor
    scales: torch.Tensor
    offsets: torch.Tensor
    start: int

    def part(self, rows: slice) -> "Block":
        group = len(self.values) // len(self.offsets)
        offsets = self.offsets[rows.start // group : rows.stop // group]
        return Block(self.values[rows], self.scales[rows], offsets, self.start + rows.start)

    def to(self, device: str | torch.device) -> "Block":
        return Block(self.values.to(device), self.scales.to(device), self.offsets.to(device), self.start)


class Shortlist:
    """The `length` lowest keys of each query. No base row that was left out has a key below `beyond`.

    Groups come in random order, so a tile with a share of the `total` base rows seldom has much more than
    that share of the best. Without a `total`, each tile may have them all.
    """

    def __init__(self, scales: torch.Tensor, length: int, total: int | None) -> None:
        self._factors = -2 * scales[:, None]
        self._length, self._total = length, total
        self._keys: list[torch.Tensor] = []
        self._positions: list[torch.Tensor] = []
        self.beyond = torch.full_like(scales, torch.inf)

    def offer(self, dots: torch.Tensor, base: Block) -> None:
        """`dots` has a row for each query and a column for each row of `base`. It may be transposed."""
        count, size = len(base.offsets), len(base.values) // len(base.offsets)
        groups, scales = dots.unflatten(1, (count, size)), base.scales[::size].contiguous()
        # A reduction is fast only when it writes in the order in which it reads.
        peaks = groups.amax(2) if dots.is_contiguous() else groups.permute(1, 2, 0).amax(1).T
        keys = torch.mul(peaks, scales, out=scales.new_empty(peaks.shape))
        torch.addcmul(base.offsets, keys, self._factors, out=keys)
        opened = self._lowest(keys, self._expected(len(base.values)))[1]

        members = groups.gather(1, opened[:, :, None].expand(-1, -1, size))
        factors = scales[opened].mul_(self._factors)
        keys = torch.addcmul(base.offsets[opened][:, :, None], members, factors[:, :, None]).flatten(1)
        # Copies of a row lie in one group, which may therefore have nothing but winners.
        keys, chosen = self._lowest(keys, self._expected(len(base.values), size))
        places = torch.arange(opened.shape[1], dtype=torch.int32, device=dots.device)
        shifts = (opened.int() - places).mul_(size).add_(base.start)
        self._take(keys, shifts.gather(1, chosen // size).add_(chosen))

    def absorb(self, other: "Shortlist") -> None:
        """Take in what another device found for the same queries."""
        keys, positions, beyond = (tensor.to(self.beyond.device) for tensor in other.close())
        torch.minimum(self.beyond, beyond, out=self.beyond)
        self._take(keys, positions)

    def close(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The keys in no order, their positions, and `beyond`."""
        if len(self._keys) > 1:
            keys, chosen = self._lowest(torch.cat(self._keys, 1), self._length)
            self._keys, self._positions = [keys], [torch.cat(self._positions, 1).gather(1, chosen)]
        return self._keys[0], self._positions[0], self.beyond

    def _take(self, keys: torch.Tensor, positions: torch.Tensor) -> None:
        self._keys.append(keys)
        self._positions.append(positions)
        if sum(held.shape[1] for held in self._keys) > 2 * self._length:
            self.close()

    def _expected(self, rows: int, spare: int = 0) -> int:
        mean = self._length * rows / (self._total or rows)
        return min(self._length, math.ceil(mean + 2 * math.sqrt(mean) + 2) + spare)

    def _lowest(self, keys: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        lowest, chosen = keys.topk(min(count, keys.shape[1]), largest=False, sorted=False)
        if chosen.shape[1] < keys.shape[1]:
            torch.minimum(self.beyond, lowest.amax(1), out=self.beyond)
        return lowest, chosen
