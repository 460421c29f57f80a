"""The CUDA back end, in device-neutral torch: GPUs screen, and the CPU re-ranks what they keep.

The products are int8 into int32, which is exact, or float64. No torch setting (TF32, autocast, reduced-
precision sums) applies to either, so the bounds hold whatever the host program has switched on.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardmill.knn import workers
from shardmill.knn.candidates import Lists, Pruning, Side, list_room
from shardmill.knn.codes import ROW_MULTIPLE, Codes, Screen
from shardmill.knn.cpu import queries_a_piece
from shardmill.knn.job import Frame, Progress, SearchJob
from shardmill.knn.rerank import close_and_rerank
from shardmill.samples.blocks import blocks

QUERY_TILE = 16 * ROW_MULTIPLE
BASE_TILE = 512 * ROW_MULTIPLE
# Columns are ruled out in groups, because `topk` over whole tiles costs more than the product.
GROUP = 32
_TILE_BYTES = 2 << 30


def multiplies_int8(device: str) -> bool:
    return torch.device(device).type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def room(device: str) -> float:
    """The bytes of codes that fit beside a tile's temporaries."""
    if torch.device(device).type != "cuda":
        return float("inf")
    free = torch.cuda.mem_get_info(device)[0]
    return max(free - _TILE_BYTES, free / 8) / 2


class _Tensors(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor
    norms: torch.Tensor
    errors: torch.Tensor

    @classmethod
    def of(cls, codes: Codes, device: str) -> "_Tensors":
        # `amin` would spread the padding's NaN through its group.
        arrays = codes._replace(norms=np.where(np.isnan(codes.norms), np.float32(np.inf), codes.norms))
        return cls(*(torch.from_numpy(array).to(device) for array in arrays))


class TorchIndex:
    """The codes of a job's base rows, on each device. Blocks of queries go to whichever device is free."""

    def __init__(self, devices: Sequence[str], job: SearchJob, screen: Screen, frame: Frame) -> None:
        self.screen, self.frame = screen, frame
        codes = screen.encode(job.base, job.base_rows, frame, threads=True)
        self.errors = codes.errors
        self._idle = [(device, _Tensors.of(codes, device)) for device in devices]
        self._free = threading.Semaphore(len(devices))

    def search(self, job: SearchJob, capacity: int, progress: Progress, *, guess: bool = True) -> np.ndarray:
        count = len(job.slots)
        proven, done = np.zeros(count, bool), np.zeros(count, bool)
        # A list that is handed over full would be closed.
        kept = capacity * 9 // 10
        pruning = Pruning.after(1, job.k + job.skip_self, self.screen)

        def answer(block: slice) -> None:
            part = job.asking(block)
            codes = self.screen.encode(part.queries, part.query_rows, self.frame)
            with self._free:
                device, base = self._idle.pop()
                try:
                    nearest = _nearest(_Tensors.of(codes, device), base, kept)
                    bounds, positions, beyond = (tensor.cpu().numpy() for tensor in nearest)
                finally:
                    self._idle.append((device, base))
            real = len(part.slots)
            lists = Lists.empty(part.radii(self.frame.scale), list_room(real, capacity + 2))
            estimates = np.maximum(bounds + self.errors[positions], 0).view(np.int32)
            lists.entries[:, : bounds.shape[1]] = estimates.astype(np.int64) << 32 | positions
            lists.counts[:real] = np.isfinite(bounds[:real]).sum(axis=1)
            lists.radii[:real] = np.minimum(lists.radii, beyond - codes.errors)[:real]
            proven[block] = close_and_rerank(
                part, Side(codes, lists, 0, pruning), self.errors, self.frame.scale
            )
            done[block] = True

        size = queries_a_piece(count, 4 * capacity, QUERY_TILE)
        workers.run_all(answer, blocks(count, size), lambda: progress(float(done.mean())))
        return proven


def _nearest(queries: _Tensors, base: _Tensors, kept: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each query's `kept` lowest bounds in order, their positions, and a bound on all the others.

    A bound here is the distance between the codes less the base row's error, but not yet the query's.
    """
    count, device = len(queries.values), queries.values.device
    bounds = queries.norms.new_empty((count, 0))
    positions = torch.empty((count, 0), dtype=torch.int64, device=device)
    beyond = queries.norms.new_full((count,), torch.inf)
    members = torch.arange(GROUP, device=device)
    width = min(BASE_TILE, max(1, (1 << 26) // (base.values.shape[1] * ROW_MULTIPLE)) * ROW_MULTIPLE)

    def bound(partial: torch.Tensor, errors: torch.Tensor) -> torch.Tensor:
        return (partial + queries.norms[:, None]).clamp_(min=0).sqrt_().sub_(errors)

    for tile in blocks(len(base.values), width):
        workers.checkpoint()
        values, scales, norms, errors = (tensor[tile] for tensor in base)
        partial = _dots(queries.values, values) * scales
        torch.addcmul(norms, partial, queries.scales[:, None], value=-2, out=partial)
        by_group = bound(partial.view(count, -1, GROUP).amin(2), errors.view(-1, GROUP).amax(1))
        best, groups = by_group.topk(min(kept, by_group.shape[1]), largest=False)
        if groups.shape[1] < by_group.shape[1]:
            beyond = torch.minimum(beyond, best[:, -1])
        columns = (groups[:, :, None] * GROUP + members).flatten(1)
        offered = torch.cat([bounds, bound(partial.gather(1, columns), errors[columns])], 1)
        bounds, chosen = offered.topk(min(kept, offered.shape[1]), largest=False)
        positions = torch.cat([positions, columns + tile.start], 1).gather(1, chosen)
        if chosen.shape[1] < offered.shape[1]:
            beyond = torch.minimum(beyond, bounds[:, -1])
    return bounds, positions, beyond


def _dots(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if left.dtype == torch.int8:
        return torch._int_mm(left, right.T)
    return (left.double() @ right.double().T).float()
