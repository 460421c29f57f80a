"""Exporting and trying a model in another process, while a machine's first run starts and reads images."""

import contextlib
import dataclasses
import gc
import json
import os
import subprocess
import sys
from collections.abc import Iterator

from shardmill.embed.devices import pick_device
from shardmill.embed.precision import is_resolved, resolve
from shardmill.samples.features import FeatureSpec


@contextlib.contextmanager
def preparing(spec: FeatureSpec, device: str) -> Iterator[None]:
    """`resolve` then waits on the cache's lock. If the process fails, it does the work, and has the error."""
    # A program that has torch, as one with a GPU now does, has paid much of the cost.
    if pick_device(device, spec.precision) != "cpu" or "torch" in sys.modules or is_resolved(spec, "cpu"):
        yield
        return
    command = [sys.executable, "-P", "-m", __name__, json.dumps(dataclasses.asdict(spec))]
    nowhere = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere) as process:
        try:
            yield
        finally:
            process.kill()


def prepare(spec: str) -> None:
    resolve(FeatureSpec(**json.loads(spec)), "cpu")


if __name__ == "__main__":
    gc.disable()  # imports make no garbage, and looking for it is a quarter of their time
    prepare(sys.argv[1])
    os._exit(0)
