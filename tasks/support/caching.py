"""What every task shares: its arguments, its answer, its retries and its reuse."""

import errno
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import pyarrow as pa
from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.states import Completed

from shardmill.recipe import Recipe
from shardmill.store.objects import Store
from shardmill.store.results import Result, find_result, save_result

T = TypeVar("T")
Contents = Mapping[str, bytes | Path | pa.Table]

_LASTING_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG)


@dataclass(frozen=True)
class Run:
    """What a flow hands to each of its tasks. A `dry` run stops at the first costly work."""

    recipe: Recipe
    store: Store
    refresh: tuple[str, ...] = ()
    dry: bool = False


class WouldComputeError(Exception):
    """A dry run came to work that is not in the store."""


@dataclass(frozen=True)
class Step(Generic[T]):
    """A task's answer. `uses` is what gc must keep, and `setup_seconds` went on imports and models."""

    value: T
    cached: bool = False
    computed: int = 0
    reused: int = 0
    setup_seconds: float = 0.0
    uses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StageTask(Generic[T]):
    """A function, and the Prefect task that runs it as part of a stage."""

    stage: str
    function: Callable[..., Step[T]]
    task: Task[..., Any]


def stage_task(stage: str, title: str) -> Callable[[Callable[..., Step[T]]], StageTask[T]]:
    """Make a task. `title` names its runs in the UI, and may refer to its arguments in braces."""

    def decorate(function: Callable[..., Step[T]]) -> StageTask[T]:
        @functools.wraps(function)
        def show_reuse(*args: Any, **kwargs: Any) -> Any:
            step = function(*args, **kwargs)
            return Completed(name="Cached", data=step) if step.cached else step

        # Prefect's own cache would answer even when the artifact behind its answer is gone.
        task: Task[..., Any] = Task(
            show_reuse,
            name=function.__name__.replace("_", " "),
            task_run_name=title,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=2,
            retry_delay_seconds=[1, 5],
            retry_condition_fn=_may_pass,
        )
        return StageTask(stage, function, task)

    return decorate


def _may_pass(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    error = state.data
    if isinstance(error, OSError):
        return error.errno not in _LASTING_ERRORS and not isinstance(error, PermissionError)
    return type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp", "httpx"))


def step_of(result: Result, *, cached: bool, computed: int = 0, reused: int = 0) -> Step[Result]:
    uses, notes = [result.folder, *result.summary.get("uses", [])], result.summary.get("notes", [])
    return Step(result, cached, computed, reused, uses=uses, notes=notes)


def stored(run: Run, folder: str, contents: Contents, summary: dict[str, Any]) -> tuple[Result, bool]:
    """Store what was cheap to make, unless it is there. Says whether it was."""
    found = find_result(run.store, f"cache/{folder}")
    return found or save_result(run.store, f"cache/{folder}", contents, summary), found is not None


def reuse_or_compute(
    run: Run, stage: str, key: str, count: int, compute: Callable[[Path], tuple[Contents, dict[str, Any]]]
) -> Step[Result]:
    """The stage's result under a key. `compute` gets a scratch folder, and gives contents and a summary."""
    folder = f"cache/{stage}/{key}"
    if stage not in run.refresh and (found := find_result(run.store, folder)):
        return step_of(found, cached=True, reused=count)
    if run.dry:
        raise WouldComputeError(stage)
    with run.store.scratch() as scratch:
        return step_of(save_result(run.store, folder, *compute(scratch)), cached=False, computed=count)


def idle_task(stage: str) -> StageTask[None]:
    """A task that stands in the run's graph for a stage that the recipe has no use for."""

    def nothing_to_do(run: Run) -> Step[None]:
        return Step(None, cached=True)

    return stage_task(stage, f"{stage}: not needed")(nothing_to_do)
