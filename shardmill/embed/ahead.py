"""Getting a model ready on a CPU while a run waits for its server and reads its images."""

import contextlib
import dataclasses
import gc
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from shardmill.embed.devices import CPU_ONLY, pick_device
from shardmill.embed.embedder import load
from shardmill.embed.precision import is_resolved, resolve
from shardmill.samples.features import FeatureSpec


def preparing(spec: FeatureSpec, device: str) -> contextlib.AbstractContextManager[None]:
    """The stage then waits for this work. If it has failed, the stage does it again, and has the error."""
    # A program that has torch, as one with a GPU now does, has paid much of the cost.
    if pick_device(device, spec.precision) != "cpu" or "torch" in sys.modules:
        return contextlib.nullcontext()
    return _loading(spec) if is_resolved(spec, "cpu") else _exporting(spec)


@contextlib.contextmanager
def _loading(spec: FeatureSpec) -> Iterator[None]:
    """Only in int8, which takes a second or two, and no torch."""
    with ThreadPoolExecutor(1) as pool:
        if (resolved := resolve(spec, "cpu")).precision in CPU_ONLY:
            pool.submit(load, spec, resolved, "cpu")
        yield


@contextlib.contextmanager
def _exporting(spec: FeatureSpec) -> Iterator[None]:
    """In a process of its own, since it holds Python's lock for seconds."""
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
