"""Reuse, decided from the store. Prefect's own cache would answer even when its artifact is gone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import pyarrow as pa

from shardmill.store.keys import table_key
from shardmill.store.results import Result, find_result, save_result
from shardmill.tasks.support.state import Run
from shardmill.tasks.support.table import COLUMNS

T = TypeVar("T")
Contents = Mapping[str, bytes | Path | pa.Table]


class WouldComputeError(Exception):
    """A dry run came to work that is not in the store."""


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """A piece of work's answer. `uses` is what gc must keep; `setup_seconds` went on imports and models."""

    value: T
    cached: bool = False
    computed: int = 0
    reused: int = 0
    setup_seconds: float = 0.0
    uses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def outcome_of(result: Result, *, cached: bool, count: int = 0) -> Outcome[Result]:
    uses, notes = [result.folder, *result.summary.get("uses", [])], result.summary.get("notes", [])
    return Outcome(result, cached, 0 if cached else count, count if cached else 0, uses=uses, notes=notes)


def save_unless_cached(
    run: Run, folder: str, contents: Contents, summary: dict[str, Any], count: int = 0
) -> Outcome[Result]:
    """For what is cheap to make, and costs only the writing."""
    found = find_result(run.store, f"cache/{folder}")
    result = found or save_result(run.store, f"cache/{folder}", contents, summary)
    return outcome_of(result, cached=found is not None, count=count)


def save_layer(run: Run, columns: pa.Table) -> Outcome[Result]:
    return save_unless_cached(run, f"columns/{table_key(columns)}", {COLUMNS: columns}, {})


def reuse_or_compute(
    run: Run, stage: str, key: str, count: int, compute: Callable[[Path], tuple[Contents, dict[str, Any]]]
) -> Outcome[Result]:
    """The stage's result under a key. `compute` gets a scratch folder, and gives contents and a summary."""
    folder = f"cache/{stage}/{key}"
    if stage not in run.refresh and (found := find_result(run.store, folder)):
        return outcome_of(found, cached=True, count=count)
    if run.dry:
        raise WouldComputeError
    with run.store.scratch() as scratch:
        return outcome_of(save_result(run.store, folder, *compute(scratch)), cached=False, count=count)
