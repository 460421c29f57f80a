"""Scans cells on GPUs, in device-neutral torch: one batched product of many small tiles.

A cell is a run of pages, and a tile is a page by some of the queries that probe it. The products are in half
precision, which rounds about as much as the codes do. They only choose what the CPU measures.
"""

import queue
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardmill.knn import workers
from shardmill.knn.codes import ROW_MULTIPLE, Codes
from shardmill.samples.blocks import blocks, row_blocks

PAGE = ROW_MULTIPLE
TILE_QUERIES = 64
# What is held at once: the estimates of a block of queries, and the codes of a batch of tiles.
ESTIMATES = 1 << 26
_GATHERED_VALUES = 1 << 27
# Codes are divided by this, so that half precision holds their products.
_UNIT = 128


class _Pages(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor
    norms: torch.Tensor
    starts: torch.Tensor


class TorchScanner:
    """The codes of cells, in whole pages, on each device. Blocks of queries go to whichever is free."""

    def __init__(self, devices: Sequence[str], codes: Codes, starts: np.ndarray) -> None:
        norms = np.where(np.isnan(codes.norms), np.float32(np.inf), codes.norms)
        arrays = [array.reshape(-1, PAGE, *array.shape[1:]) for array in (codes.values, codes.scales, norms)]
        self._idle: queue.SimpleQueue[_Pages] = queue.SimpleQueue()
        for device in devices:
            self._idle.put(_Pages(*(torch.from_numpy(part).to(device) for part in (*arrays, starts // PAGE))))

    def nearest(self, queries: Codes, probes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        base = self._idle.get()
        try:
            arrays = queries.values, queries.scales, queries.norms, probes
            values, scales, norms, cells = (
                torch.from_numpy(np.ascontiguousarray(array[: len(probes)])).to(base.values.device)
                for array in arrays
            )
            positions, squares = _nearest(
                values.half() / _UNIT, 2 * _UNIT * scales, cells.long(), base, count
            )
            return positions.cpu().numpy(), (squares + norms[:, None]).cpu().numpy()
        finally:
            self._idle.put(base)


def _nearest(
    values: torch.Tensor, scales: torch.Tensor, cells: torch.Tensor, base: _Pages, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions, and estimates less the query's norm. A query's pages are numbered through its cells."""
    asked, device = len(cells), cells.device
    lengths = torch.where(cells < 0, 0, base.starts[cells + 1] - base.starts[cells])
    ends = lengths.cumsum(1)
    offsets = base.starts[cells] - (ends - lengths)
    best = scales.new_full((asked, count), torch.inf)
    positions = cells.new_full((asked, count), -1)
    for window in row_blocks(int(ends.max()), asked * PAGE, ESTIMATES):
        workers.checkpoint()
        numbers = torch.arange(window.start, window.stop, device=device).repeat(asked, 1)
        probe = torch.searchsorted(ends, numbers, right=True).clamp_(max=cells.shape[1] - 1)
        pages = torch.where(numbers < ends[:, -1:], offsets.gather(1, probe) + numbers, -1)
        estimates = _estimates(values, scales, pages, base)
        lowest, places = estimates.topk(min(count, estimates.shape[1]), largest=False)
        found = pages.gather(1, places // PAGE) * PAGE + places % PAGE
        best, chosen = torch.cat([best, lowest], 1).topk(count, largest=False)
        positions = torch.cat([positions, found], 1).gather(1, chosen)
    return torch.where(best < torch.inf, positions, -1), best


def _estimates(values: torch.Tensor, scales: torch.Tensor, pages: torch.Tensor, base: _Pages) -> torch.Tensor:
    """For each query, against the rows of its `pages`, of which −1 is none."""
    asked, each = pages.shape
    visits = (pages.flatten() >= 0).nonzero()[:, 0]
    visited, order = pages.flatten()[visits].sort()
    seats = (
        torch.arange(len(visited), device=pages.device) - torch.searchsorted(visited, visited)
    ) % TILE_QUERIES
    tile_pages = visited[seats == 0]
    # Empty seats write to a spare last row.
    seated = pages.new_full((len(tile_pages), TILE_QUERIES), pages.numel())
    seated[(seats == 0).cumsum(0) - 1, seats] = visits[order]
    estimates = scales.new_full((pages.numel() + 1, PAGE), torch.inf)
    for batch in blocks(len(seated), max(1, _GATHERED_VALUES // (PAGE * values.shape[1]))):
        askers, own = (seated[batch] // each).clamp_(max=asked - 1), tile_pages[batch]
        dots = torch.bmm(values[askers], base.values[own].half().div_(_UNIT).transpose(1, 2))
        scaled = dots * (_UNIT * base.scales[own, None])
        estimates[seated[batch]] = torch.addcmul(
            base.norms[own, None], scaled, scales[askers, None], value=-1
        )
    return estimates[:-1].view(asked, -1)
