"""The CUDA back end, in device-neutral torch: GPUs screen, and meanwhile the CPU re-ranks what they keep."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from shardmill.knn import workers
from shardmill.knn.candidates import Pruning, Side
from shardmill.knn.codes import ROW_MULTIPLE, WIDEST_INT8, Codes, Screen, padded_rows
from shardmill.knn.groups import Groups, encode
from shardmill.knn.job import Frame, Progress, SearchJob
from shardmill.knn.rerank import rerank
from shardmill.knn.shortlists import Block, Shortlist
from shardmill.knn.tiling import Tiling, product
from shardmill.samples.blocks import blocks

_RERANKED_AT_ONCE = 8 * ROW_MULTIPLE

# Which of a job's queries, their codes, and their closed shortlists.
_Strip = tuple[np.ndarray, Codes, list[np.ndarray]]


def free_bytes(device: str) -> int:
    """CPU tensors, which tests and benchmarks use, stand in for a card of 16 GiB."""
    if torch.device(device).type != "cuda":
        return 16 << 30
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def room(device: str) -> float:
    """The bytes that codes may take. As much is for lists, and the rest for a tile's temporaries."""
    return free_bytes(device) / 4


def proven_screens(devices: Sequence[str], width: int) -> list[Screen]:
    """The screens that pass on each device. Old cards lack int8, and a torch setting may coarsen floats."""
    screens = [Screen.int8_matrix(width)] * (width <= WIDEST_INT8) + [Screen(width)]
    return [screen for screen in screens if all(passes_self_test(device, screen) for device in devices)]


def passes_self_test(device: str, screen: Screen) -> bool:
    """Whether the device finds the keys that NumPy does, for the rows and for the columns of a tile."""
    rng, count, size, length = np.random.default_rng(0), 2 * ROW_MULTIPLE, 8, 5
    if screen.packing:
        values = rng.integers(-127, 128, (count, screen.row_bytes), np.int8)
    else:
        # Every bit of TF32 is in use, and few enough values that their sums are exact.
        values = np.zeros((count, screen.width), np.float32)
        values[:, -4:] = rng.integers(-2047, 2048, values[:, -4:].shape)
    scales = 2 ** rng.integers(3, size=count // size).repeat(size).astype(np.float32)
    offsets = rng.integers(1000, size=count // size).astype(np.float32)
    exact = values.astype(np.float64) @ values.astype(np.float64).T
    keys = offsets.repeat(size) - 2 * scales[:, None] * scales * exact
    lowest = np.sort(keys)[:, :length]
    try:
        base = _block(values, scales, offsets).to(device)
        with torch.autocast(base.values.device.type, enabled=False):
            dots = product(base.values, base.values)
        agrees = [np.array_equal(dots.cpu().numpy(), exact)]
        for tile in (dots, dots.T):
            shortlist = Shortlist(base.scales, length, None)
            shortlist.offer(tile, base)
            found, positions, beyond = (tensor.cpu().numpy() for tensor in shortlist.close())
            pairs = (np.sort(found), lowest), (found, np.take_along_axis(keys, positions, 1))
            agrees += [np.allclose(*pair, 1e-6, 0.01) for pair in (*pairs, (beyond, lowest[:, -1]))]
    except RuntimeError:
        return False
    return all(agrees)


class TorchIndex:
    """The codes of a job's base rows, shared out among the devices."""

    def __init__(self, devices: Sequence[str], job: SearchJob, screen: Screen, frame: Frame) -> None:
        self.devices, self.screen, self.frame = devices, screen, frame
        self.free = min(map(free_bytes, devices))
        self.groups = Groups.of(job, screen, frame)
        whole = _block(self.groups.codes.values, self.groups.codes.scales, self.groups.offsets)
        shares = blocks(len(whole.values), padded_rows(-(-len(whole.values) // len(devices))))
        self.shards = [whole.part(share).to(device) for share, device in zip(shares, devices, strict=False)]

    def search(self, job: SearchJob, capacity: int, progress: Progress, *, guess: bool = True) -> np.ndarray:
        job = replace(job, base_rows=self.groups.rows)
        tiling = Tiling(self.shards, capacity, guess, self.free)
        mutual = job.queries is job.base and np.array_equal(np.sort(job.query_rows), np.sort(job.base_rows))
        strips = (self._mutually if mutual and tiling.holds_every_list else self._one_way)(job, tiling)
        proven, done = np.zeros(len(job.slots), bool), np.zeros(len(job.slots), bool)

        def measure(strip: _Strip, piece: slice) -> None:
            which, codes = strip[0][piece], strip[1].part(piece)
            lists = self.groups.lists(codes, *(array[piece] for array in strip[2]))
            side = Side(codes, lists, 0, Pruning.after(1, job.k, self.screen))
            errors, everyone = self.groups.codes.errors, np.arange(len(which))
            proven[which] = rerank(job.asking(which), side, errors, self.frame.scale, everyone)
            done[which] = True

        # A new thread is also outside the caller's autocast.
        with ThreadPoolExecutor(1, "knn-screen") as screening:
            ahead = screening.submit(next, strips, None)
            while strip := ahead.result():
                ahead = screening.submit(next, strips, None)
                pieces = blocks(len(strip[0]), _RERANKED_AT_ONCE)
                workers.run_all(partial(measure, strip), pieces, lambda: progress(float(done.mean())))
        return proven

    def _one_way(self, job: SearchJob, tiling: Tiling) -> Iterator[_Strip]:
        for rows in blocks(len(job.slots), tiling.queries_at_once):
            codes = encode(self.screen, job.queries, job.query_rows[rows], self.frame)
            found = tiling.against(torch.from_numpy(codes.values), torch.from_numpy(codes.scales))
            yield np.arange(rows.start, rows.stop), codes, _fetched(found, rows.stop - rows.start)

    def _mutually(self, job: SearchJob, tiling: Tiling) -> Iterator[_Strip]:
        asker = np.empty(len(job.slots), np.int64)
        asker[np.argsort(job.base_rows)] = np.argsort(job.query_rows)
        for block, found in tiling.mutually():
            rows = slice(block.start, block.start + len(block.values))
            yield asker[rows], self.groups.codes.part(rows), _fetched(found, len(asker[rows]))


def _block(values: np.ndarray, scales: np.ndarray, offsets: np.ndarray) -> Block:
    return Block(torch.from_numpy(values), torch.from_numpy(scales), torch.from_numpy(offsets), 0)


def _fetched(shortlist: Shortlist, count: int) -> list[np.ndarray]:
    return [tensor[:count].cpu().numpy() for tensor in shortlist.close()]
