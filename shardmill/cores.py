"""How many cores and GPUs this process should keep busy."""

import ctypes
import os
import sys


def core_count() -> int:
    """Ray and batch schedulers state a task's share of the cores in OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(share)) if share.isdecimal() and int(share) else cores


def cuda_count() -> int:
    """Answers at once on a machine with no driver, where importing torch to ask it takes seconds."""
    if "torch" not in sys.modules and not _has_gpu_driver():
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _has_gpu_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return os.path.exists("/dev/kfd")  # AMD's ROCm, which torch also calls CUDA
    return True
