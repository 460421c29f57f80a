"""Chooses how and where a job is searched. Small jobs load neither numba nor torch."""

import re
import sys

from shardmill.cores import cuda_count
from shardmill.errors import InputError
from shardmill.knn import plain, points
from shardmill.knn.job import Progress, SearchJob
from shardmill.knn.points import Measure

# Roughly what loading the compiled kernels costs, in values that NumPy could measure meanwhile.
PLAIN_WORK = 1 << 26
# Below this many multiplications, the CPU is done before torch has started a GPU.
GPU_WORK = 1 << 39


def check_device(device: str) -> None:
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise InputError(f"The device {device!r} is unknown; use auto, cpu, cuda or cuda:N.")
    if device.startswith("cuda") and not _gpus(device):
        raise InputError(f"The device {device} names a CUDA GPU that this machine lacks; use cpu or auto.")


def measure_for(values: int) -> Measure:
    """Both give the same bits. The compiled one is worth loading only for many values."""
    if values <= PLAIN_WORK // 8 and "shardmill.knn.cascade" not in sys.modules:
        return points.measure
    from shardmill.knn import rows

    return rows.measure


def improve(job: SearchJob, device: str, progress: Progress | None = None) -> None:
    """Make `job.found` exact."""
    report = progress or (lambda _: None)
    askers, rows, width = len(job.query_rows), len(job.base_rows), job.base.width
    if askers and rows:
        plain_work = (askers * min(job.k, rows) + rows + askers) * (width + 64) + askers * rows * (
            width + 256
        ) // 128
        if plain_work <= PLAIN_WORK and not device.startswith("cuda"):
            plain.improve(job, points.measure, report)
        else:
            from shardmill.knn import cascade

            on_cpu = device == "cpu" or (device == "auto" and askers * rows * width < GPU_WORK)
            cascade.improve(job, cascade.backend(width, [] if on_cpu else _gpus(device)), report)
    report(1.0)


def _gpus(device: str) -> list[str]:
    names = (f"cuda:{number}" for number in range(cuda_count()))
    return [name for name in names if device in ("auto", "cuda", name)]
