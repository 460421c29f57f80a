"""What this machine can compute on, and in which precisions. torch is asked only where a GPU may be."""

import platform
import re
from collections import Counter

from shardmill.cores import gpu_problems, usable_gpus
from shardmill.errors import InputError

PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")
# A form of int8 that only `auto` chooses.
BLOCKS = "int8-blocks"
CPU_ONLY = ("int8", BLOCKS)
BF16_FLAGS = {"avx512bf16", "amx-bf16", "bf16"}
_FIRST_WITH_BF16 = (8, 0)


def check_device(device: str) -> None:
    """Raise InputError unless this machine has `device`."""
    if device in ("auto", "cpu"):
        return
    if device == "mps":
        if not has_mps():
            raise InputError("device is 'mps', but torch finds no Apple GPU here: use 'auto' or 'cpu'.")
    elif not re.fullmatch(r"cuda(:\d+)?", device):
        raise InputError(f"device '{device}' is unknown: use auto, cpu, cuda, cuda:N or mps.")
    elif not usable_gpus(device):
        if problems := gpu_problems(device):
            raise InputError(f"device is '{device}', but {problems[0]}")
        count = len(usable_gpus("cuda"))
        found = f"only {count} CUDA GPU(s)" if count else "no CUDA GPU"
        raise InputError(f"device is '{device}', but torch finds {found} here: use 'auto' or 'cpu'.")


def pick_device(device: str, precision: str) -> str:
    """`auto` is CUDA, then MPS, then the CPU, where alone int8 runs."""
    check_device(device)
    if precision in CPU_ONLY and device not in ("auto", "cpu"):
        raise InputError(
            f"precision '{precision}' runs on the CPU only: use 'auto' or 'fp16' with device '{device}'."
        )
    if device != "auto":
        return device
    if precision in CPU_ONLY:
        return "cpu"
    return "cuda" if usable_gpus(device) else "mps" if has_mps() else "cpu"


def device_name(device: str) -> str:
    """A concrete device, as a summary calls it."""
    if not device.startswith("cuda"):
        return "the CPU" if device == "cpu" else "the Apple GPU"
    import torch

    cards = Counter(map(torch.cuda.get_device_name, usable_gpus(device)))
    return " and ".join(f"{count} × {card}" if count > 1 else card for card, count in cards.items())


def fast_precisions(device: str) -> tuple[str, ...]:
    """The reduced precisions that a concrete device has hardware for, fastest first."""
    if device == "cpu":
        flags = cpu_flags()
        return (
            *((BLOCKS,) if {"avx2", "fma"} <= flags else ()),
            "int8",
            *(("bf16",) if BF16_FLAGS & flags else ()),
        )
    if device == "mps":
        return ("fp16",)
    import torch

    native = all(torch.cuda.get_device_capability(gpu) >= _FIRST_WITH_BF16 for gpu in usable_gpus(device))
    return ("fp16", "bf16") if native else ("fp16",)


def has_mps() -> bool:
    if platform.system() != "Darwin":
        return False
    import torch

    return torch.backends.mps.is_available()


def cpu_flags() -> frozenset[str]:
    """Empty outside Linux, where no CPU path counts on bf16 or on blocks."""
    from shardmill.machine_code import host_features

    return host_features() if platform.system() == "Linux" else frozenset()
