"""Chooses how and where a job is searched. Small jobs load neither numba nor torch."""

import logging
import re
import sys

from shardmill.cores import gpu_problems, usable_gpus
from shardmill.errors import InputError
from shardmill.knn import plain, points
from shardmill.knn.job import Progress, SearchJob
from shardmill.knn.points import Measure

# Roughly what loading the compiled kernels costs, in values that NumPy could measure meanwhile.
PLAIN_WORK = 1 << 26
# Compiling them, the first time on a machine, costs far more. So NumPy does more until they are loaded.
_UNTIL_LOADED = 8
# Below this many multiplications, the CPU is done before torch has started a GPU.
GPU_WORK = 1 << 39
_TESTED_WIDTH = 64
_log = logging.getLogger("shardmill.knn")


def check_device(device: str) -> None:
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise InputError(f"The device {device!r} is unknown; use auto, cpu, cuda or cuda:N.")
    if device.startswith("cuda") and not usable_gpus(device):
        problem = next(iter(gpu_problems(device)), "use cpu or auto.")
        raise InputError(f"The device {device} names a CUDA GPU that this machine lacks; {problem}")


def measure_for(values: int) -> Measure:
    """Both give the same bits. The compiled one is worth loading only for many values."""
    if values <= PLAIN_WORK // 8 and not _kernels_loaded():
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
        most = PLAIN_WORK * (1 if _kernels_loaded() else _UNTIL_LOADED)
        if plain_work <= most and not device.startswith("cuda"):
            plain.improve(job, points.measure, report)
        else:
            from shardmill.knn import cascade

            cascade.improve(job, cascade.backend(width, gpus_for(device, askers * rows * width)), report)
    report(1.0)


def gpus_for(device: str, multiplications: int) -> list[str]:
    """The GPUs that a search of this size should use. `auto` passes over one that fails the self-test."""
    if device == "cpu" or (device == "auto" and multiplications < GPU_WORK):
        return []
    return [gpu for gpu in usable_gpus(device) if device != "auto" or _works(gpu)]


def _kernels_loaded() -> bool:
    return "shardmill.knn.cascade" in sys.modules


def _works(gpu: str) -> bool:
    from shardmill.knn import cuda

    if not (screens := cuda.proven_screens([gpu], _TESTED_WIDTH)):
        _log.warning("The search leaves out %s, which failed its self-test.", gpu)
    return bool(screens)
