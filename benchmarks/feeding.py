"""How much of the embed stage a GPU would be idle, shown with stand-ins of known speed.

The flow, the store, the parts, reading, decoding and the engine are real. A stand-in computes one
batch at a time, by sleeping. The clock runs from the start of the first batch to the end of the last.
"""

import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import collages
import common
import torch

from shardmill import embed, flows
from shardmill.embed.torch_engines import BATCH, BatchEngine, Lane
from shardmill.samples.pixels import read_images
from shardmill.store.objects import Store
from shardmill.tasks.execution import streams

RESOLVED = embed.Resolved("stand-in", "fp16", 384)


class StandIn:
    def __init__(self, rate: float) -> None:
        self.rate, self.spans, self._lock = rate, [], threading.Lock()

    def __call__(self, pictures: torch.Tensor) -> torch.Tensor:
        with self._lock:
            start = time.perf_counter()
            time.sleep(len(pictures) / self.rate)
            self.spans.append((start, time.perf_counter()))
        return torch.ones(len(pictures), RESOLVED.dim)


def delayed(function: Callable[..., Any], seconds: float) -> Callable[..., Any]:
    return lambda *arguments, **options: time.sleep(seconds) or function(*arguments, **options)


def idle_share(photos: Path, count: int, gpus: int, rate: float, latency: float, most_parts: int) -> float:
    """Padding a short batch counts as idle."""
    devices = [StandIn(rate / gpus) for _ in range(gpus)]
    engine = BatchEngine([Lane(device, "cpu") for device in devices * 2], BATCH)
    with ExitStack() as stack:

        def replace(owner: object, name: str, value: object) -> None:
            stack.enter_context(patch.object(owner, name, value))

        def load(spec: Any, resolved: embed.Resolved, device: str) -> embed.Embedder:
            return embed.Embedder(spec, resolved, engine, "a stand-in")

        replace(embed, "resolve", lambda *_: RESOLVED)
        replace(embed, "load", load)
        replace(streams, "_MOST_PARTS", most_parts)
        # A part's images take a few rounds of requests.
        replace(import_module("shardmill.tasks.embed"), "read_images", delayed(read_images, 4 * latency))
        replace(Store, "write", delayed(Store.write, latency))
        flows.run(photos, store=photos.with_name("store"), refresh="embed", until="embed")
    starts, ends = zip(*(span for device in devices for span in device.spans), strict=True)
    return 1 - count / rate / (max(ends) - min(starts))


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=4096)
    parser.add_argument("--rate", type=float, default=400, help="images a second, of all stand-ins together")
    parser.add_argument("--gpus", type=int, default=2)
    parser.add_argument("--latency", type=float, default=0.05, help="seconds for a request to the store")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        photos = Path(folder, "photos")
        collages.write_collages(collages.flowers(options.data), range(options.images), (400, 300), photos)
        given = (photos, options.images, options.gpus, options.rate, options.latency)
        rows = [
            (title, f"{idle_share(*given, most_parts):.1%}")
            for title, most_parts in (("in one stream", streams._MOST_PARTS), ("one after another", 1))
        ]
    common.show(f"{options.gpus} stand-in GPUs, {options.rate:.0f} images/s", ("parts", "idle"), rows)


if __name__ == "__main__":
    main()
