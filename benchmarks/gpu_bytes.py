"""Counts the bytes that the CUDA search moves on the device for each pair. It needs no GPU.

The search runs on tensors that have shapes and no values, so it would fail if it waited for one. Each torch
operation counts its inputs and outputs once; a gather counts only what it picks from its source.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from common import parser, show
from torch.utils._python_dispatch import TorchDispatchMode

from shardmill.knn.codes import padded_rows
from shardmill.knn.groups import group_size
from shardmill.knn.shortlists import Block
from shardmill.knn.tiling import Tiling

CARDS = {"16 GiB": 15 << 30, "80 GiB": 78 << 30}
_ALLOCATING = ("empty", "new_empty", "empty_like", "empty_strided")


def size(tensor: torch.Tensor) -> int:
    """What is broadcast is read once."""
    lengths = (length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(lengths) * tensor.element_size()


def tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.moved: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not func.is_view and name not in _ALLOCATING:
            read, written = tensors(args), tensors(result)
            if name in ("gather", "index"):
                read[0] = result
            self.moved[name] += sum(map(size, read + written))
        return result


def counted(work: Callable[[], object], pairs: int) -> list[float]:
    with Traffic() as traffic:
        work()
    return [traffic.moved["_int_mm"] / pairs, traffic.moved.total() / pairs]


def measure(count: int, width: int, k: int, free: int) -> list[list[Any]]:
    rows = padded_rows(count)
    with torch.device("meta"):
        values, scales = torch.empty((rows, width), dtype=torch.int8), torch.empty(rows)
        base = Block(values, scales, torch.empty(rows // group_size(count, k)), 0)
    # The length with which the search starts, and which ordinary features keep.
    tiling = Tiling([base], 4 * k + 48, True, free)
    asked = min(rows, tiling.queries_at_once)
    other = counted(lambda: tiling.against(values[:asked], scales[:asked]).close(), asked * count)
    if not tiling.holds_every_list:
        return [["itself", *other], ["other queries", *other]]
    itself = counted(lambda: [found.close() for _, found in tiling.mutually()], count**2)
    return [["itself", *itself], ["other queries", *other]]


def main() -> None:
    arguments = parser(__doc__, data=False)
    arguments.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments.add_argument("--width", type=int, default=384)
    arguments.add_argument("--k", type=int, default=50)
    options = arguments.parse_args()
    table = [
        [f"{count:,}", card, *row]
        for count in options.rows
        for card, free in CARDS.items()
        for row in measure(count, options.width, options.k, free)
    ]
    show("Bytes moved for each query and row", ["rows", "card", "searched by", "product", "all"], table)


if __name__ == "__main__":
    main()
