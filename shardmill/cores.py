"""How many cores, and which GPUs, this process should keep busy."""

import ctypes
import functools
import os
import sys
import warnings

# What cuInit answers where there is a driver, or its stub, and no GPU to be seen.
_NO_GPU = (100, 34)


def core_count() -> int:
    """Ray and batch schedulers state a task's share of the cores in OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(share)) if share.isdecimal() and int(share) else cores


def usable_gpus(device: str) -> list[str]:
    """The CUDA GPUs that `device` allows and torch can compute on, as `cuda:N`."""
    return [gpu for gpu, fault in _faults(device).items() if not fault]


def gpu_problems(device: str) -> list[str]:
    """A sentence for each reason why torch can't use a GPU that is here, and that `device` allows."""
    return [
        f"torch can't use this machine's GPU ({fault}); "
        "install a driver and a build of torch that suit the card and each other."
        for fault in dict.fromkeys(filter(None, _faults(device).values()))
    ]


def _faults(device: str) -> dict[str, str]:
    """By GPU. A machine without one is spared the seconds that importing torch takes."""
    if (device != "auto" and not device.startswith("cuda")) or not _has_gpu():
        return {}
    import torch

    with warnings.catch_warnings(action="ignore"):
        # With a bad driver or build torch counts none, and trying the first one tells why.
        gpus = [f"cuda:{number}" for number in range(max(torch.cuda.device_count(), 1))]
        return {gpu: _fault(gpu) for gpu in gpus if device in ("auto", "cuda", gpu)}


def _fault(gpu: str) -> str:
    """torch counts a card that it has no kernels for, so only running one shows that it can."""
    import torch

    try:
        torch.ones(1, device=gpu).add(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
    return ""


@functools.cache
def _has_gpu() -> bool:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        if not os.path.exists("/dev/kfd"):
            return False
        import torch  # AMD's ROCm, which torch also calls CUDA. Most built-in graphics have that file too.

        return torch.cuda.is_available()
    return driver.cuInit(0) not in _NO_GPU
