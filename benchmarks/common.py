"""What every benchmark shares: the data folder, a quiet environment and the table of results."""

import argparse
import os
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from shardmill.machine_code import host_features

os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_ALBUMENTATIONS_UPDATE="1",
)
if "avx512bw" in host_features():
    # faiss's own OpenBLAS takes newer CPUs for far older ones, and a shell may pin a slower kernel.
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"


def parser(description: str | None, *, data: bool = True) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    if data:
        folder = os.environ.get("SHARDMILL_DATA")
        arguments.add_argument(
            "--data", type=Path, default=folder, required=not folder, help="see docs/benchmarks.md"
        )
    return arguments


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*header, title=title, caption=f"{platform.machine()}, {os.cpu_count()} cores")
    table.box = box.MARKDOWN
    for row in rows:
        table.add_row(*(f"{cell:,.3f}" if isinstance(cell, float) else str(cell) for cell in row))
    Console(width=140).print(table)
