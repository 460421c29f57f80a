"""Running a network in torch: picture by picture on CPU cores, or in batches on GPUs."""

import contextlib
import copy
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from shardmill.cores import usable_gpus
from shardmill.embed.engines import Item, Pixels, in_batches
from shardmill.embed.models.networks import Network
from shardmill.errors import ShardmillError
from shardmill.threads import map_ahead, thread_map

BATCH = 128
# Handing a thread one picture at a time would keep Python's lock busy.
_DECODED_TOGETHER = 8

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


class _WholeFloats:
    """Turns TF32, which rounds to ten bits, off while any lane is inside. torch has it only globally."""

    def __init__(self) -> None:
        self._settings: tuple[Any, ...] = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
        self._found: list[str] = []
        self._inside = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._found = [setting.fp32_precision for setting in self._settings]
                self._set(["ieee"] * len(self._settings))
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._set(self._found)

    def _set(self, values: list[str]) -> None:
        for setting, value in zip(self._settings, values, strict=True):
            setting.fp32_precision = value


_whole_floats = _WholeFloats()


class Lane:
    """One batch in flight on a device. A GPU has two, so one stages and copies while the other computes."""

    def __init__(self, network: Callable[..., torch.Tensor], device: str, *, fp32: bool = False) -> None:
        self.network = network
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.startswith("cuda") else None
        self._rounding = _whole_floats if fp32 else contextlib.nullcontext()

    def run(self, pictures: list[np.ndarray], batch: int) -> np.ndarray:
        # A short batch is padded: the same shape selects the same kernels, and so the same rounding.
        shape = (batch, *pictures[0].shape)
        with torch.inference_mode(), self._rounding, self._on_device():
            staged = torch.empty(shape, dtype=torch.uint8, pin_memory=self.stream is not None)
            np.stack(pictures, out=staged.numpy()[: len(pictures)])
            staged.numpy()[len(pictures) :] = 0
            rows = self.network(staged.to(self.device, non_blocking=self.stream is not None))
            return rows[: len(pictures)].cpu().numpy()

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        if self.stream is None:
            yield
            return
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            yield


class BatchEngine:
    """The cores decode while every lane computes."""

    def __init__(self, lanes: list[Lane], batch: int) -> None:
        self.batch = batch
        # Rows leave in order, so the others need work in hand while one lane is late.
        self._ahead = 2 * len(lanes)
        self._pool = ThreadPoolExecutor(len(lanes), thread_name_prefix="shardmill-gpu")
        self._idle: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        for lane in lanes:
            self._idle.put(lane)

    def rows(self, prepare: Callable[[Item], Pixels], items: Iterable[Item]) -> Iterator[np.ndarray | None]:
        handfuls = in_batches(items, min(self.batch, _DECODED_TOGETHER))
        pictures = itertools.chain.from_iterable(thread_map(lambda some: list(map(prepare, some)), handfuls))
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
    replicas = {gpu: copy.deepcopy(network).place(gpu, precision) for gpu in usable_gpus(device)}
    for gpu in replicas:
        torch.cuda.synchronize(gpu)  # the lanes' streams don't wait for the one that cast the weights
    return BatchEngine([Lane(replicas[gpu], gpu, fp32=precision == "fp32") for gpu in [*replicas] * 2], batch)
