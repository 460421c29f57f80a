"""Running a network in torch: picture by picture on CPU cores, or in batches on GPUs."""

import contextlib
import copy
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from shardmill.embed.engines import Item, Pixels, in_batches
from shardmill.embed.models.networks import Network
from shardmill.errors import ShardmillError
from shardmill.threads import map_ahead, thread_map

BATCH = 128

_thread = threading.local()
_thread_setting = threading.Lock()


def infer_on_this_core(network: Network, pictures: np.ndarray) -> np.ndarray:
    if not hasattr(_thread, "confined"):
        _confine_to_one_thread()
        _thread.confined = True
    with torch.inference_mode():
        return network(torch.from_numpy(pictures)).numpy()


def _confine_to_one_thread() -> None:
    """torch's setting is per thread, but is also the default of threads to come: put that default back."""
    with _thread_setting:
        restore = threading.Thread(target=torch.set_num_threads, args=(torch.get_num_threads(),))
        torch.set_num_threads(1)
        restore.start()
        restore.join()


class Lane:
    """One batch in flight on a device. A CUDA GPU has two, so one copies while the other computes."""

    def __init__(self, network: Network, device: str) -> None:
        self.network = network
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.startswith("cuda") else None

    def run(self, pictures: list[np.ndarray], batch: int) -> np.ndarray:
        # A short batch is padded: the same shape selects the same kernels, and so the same rounding.
        staged = torch.empty(
            (batch, *pictures[0].shape), dtype=torch.uint8, pin_memory=self.stream is not None
        )
        np.stack(pictures, out=staged.numpy()[: len(pictures)])
        staged.numpy()[len(pictures) :] = 0
        with (
            torch.inference_mode(),
            torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext(),
        ):
            rows = self.network(staged.to(self.device, non_blocking=self.stream is not None))
            return rows[: len(pictures)].cpu().numpy()


class BatchEngine:
    """The cores decode while every lane computes."""

    def __init__(self, lanes: list[Lane], batch: int) -> None:
        self.batch = batch
        self._ahead = len(lanes) + 1
        self._pool = ThreadPoolExecutor(len(lanes), thread_name_prefix="shardmill-gpu")
        self._idle: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        for lane in lanes:
            self._idle.put(lane)

    def rows(self, prepare: Callable[[Item], Pixels], items: Iterable[Item]) -> Iterator[np.ndarray | None]:
        pictures = thread_map(prepare, items)
        batches = in_batches(pictures, self.batch)
        return itertools.chain.from_iterable(map_ahead(self._pool, self._run, batches, self._ahead))

    def _run(self, pictures: list[Pixels]) -> list[np.ndarray | None]:
        waiting = [pixels for pixels in pictures if pixels is not None]
        found: list[np.ndarray] = []
        lane = self._idle.get()
        try:
            while len(found) < len(waiting):
                batch = self.batch
                try:
                    found.extend(lane.run(waiting[len(found) :][:batch], batch))
                except RuntimeError as error:
                    self._shrink(batch, error, lane.device)
        finally:
            self._idle.put(lane)
        rows = iter(found)
        return [None if pixels is None else next(rows) for pixels in pictures]

    def _shrink(self, batch: int, error: RuntimeError, device: str) -> None:
        if "out of memory" not in str(error):  # MPS has no exception class for it
            raise error
        if batch == 1:
            raise ShardmillError(
                f"Device '{device}' has too little free memory for one picture: "
                "free some, or choose a smaller model or size, or device 'cpu'."
            ) from error
        self.batch = min(self.batch, batch // 2)


def gpu_engine(network: Network, device: str, precision: str) -> BatchEngine:
    batch = 1 if network.spec.preprocessing == "native" else BATCH
    if device == "mps":
        return BatchEngine([Lane(network.place(device, precision), device)], min(batch, 32))
    if precision == "fp32":
        torch.backends.cudnn.allow_tf32 = False  # its default rounds convolutions to ten bits
    lanes = []
    for gpu in (
        [f"cuda:{index}" for index in range(torch.cuda.device_count())] if device == "cuda" else [device]
    ):
        replica = copy.deepcopy(network).place(gpu, precision)
        torch.cuda.synchronize(gpu)  # the lanes' streams don't wait for the one that cast the weights
        lanes += [Lane(replica, gpu), Lane(replica, gpu)]
    return BatchEngine(lanes, batch)
