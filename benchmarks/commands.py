"""Whole commands, timed from outside, with the memory of all their processes."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

SHARDMILL = Path(sys.executable).with_name("shardmill")
_POLL_SECONDS = 0.25


class Cost(NamedTuple):
    """`resident` counts the pages of mapped files, which the kernel can drop, and `own` does not."""

    seconds: float
    cpu_seconds: float
    resident: int
    own: int
    output: str

    @property
    def stages(self) -> dict[str, dict[str, Any]]:
        return json.loads(self.output)["stages"]


def measure(*command: object, env: Mapping[str, str] | None = None) -> Cost:
    start, used, resident, own = time.perf_counter(), _cpu_seconds(), 0, 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, env=env)
        while process.returncode is None:
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                held = [each.memory_info() for each in (parent, *parent.children(recursive=True))]
                resident = max(resident, sum(each.rss for each in held))
                own = max(own, sum(each.rss - getattr(each, "shared", 0) for each in held))
            deadline = time.perf_counter() + _POLL_SECONDS
            while process.poll() is None and time.perf_counter() < deadline:
                time.sleep(0.01)
        seconds = time.perf_counter() - start
        output.seek(0), errors.seek(0)
        if process.returncode:
            raise SystemExit(f"{command} failed:\n{errors.read()[-3000:]}")
        return Cost(seconds, _cpu_seconds() - used, resident, own, output.read())


def run(source: Path, store: Path, *overrides: str, env: Mapping[str, str] | None = None) -> Cost:
    changes = (f"--set={override}" for override in overrides)
    return measure(SHARDMILL, "run", source, "--store", store, "--json", *changes, env=env)


def new_machine(folder: Path) -> dict[str, str]:
    """An environment with no exported model, compiled kernel or Prefect database. Downloaded weights stay."""
    kept = ("PREFECT_HOME", "SHARDMILL_CACHE", "NUMBA_CACHE_DIR")
    return os.environ | {name: str(folder / name) for name in kept}


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
