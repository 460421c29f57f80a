"""Prefect tasks that retry transient errors, and leave reuse to the store."""

import errno
import functools
from collections.abc import Callable
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun

from shardmill.store.disk import explain_full_disk
from shardmill.tasks.execution.redaction import redacts_errors
from shardmill.tasks.support.state import Run

_PERMANENT = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG)
_RETRIED = "It failed in a part, which was retried."


def mark_retried(error: BaseException) -> None:
    """A stage does not multiply the retries of its parts."""
    if is_transient(error):
        error.add_note(_RETRIED)


def is_transient(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno not in _PERMANENT and not isinstance(error, PermissionError)
    return type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp", "httpx"))


def _should_retry(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    error: Any = state.data
    return is_transient(error) and _RETRIED not in getattr(error, "__notes__", ())


TASK_OPTIONS: dict[str, Any] = {
    "cache_policy": NO_CACHE,
    "persist_result": False,
    "retries": 2,
    "retry_delay_seconds": [1, 5],
    "retry_condition_fn": _should_retry,
}


def part_task(title: str) -> Callable[[Callable[..., Any]], Task[..., Any]]:
    """Work within a stage that may run elsewhere. `title` names its runs, with arguments in braces."""

    def decorate(function: Callable[..., Any]) -> Task[..., Any]:
        @functools.wraps(function)
        def call(run: Run, *args: Any, **kwargs: Any) -> Any:
            # Here, since the disk may be another machine's.
            with explain_full_disk(run.store.url):
                return function(run, *args, **kwargs)

        name = function.__name__.replace("_", " ")
        return Task(redacts_errors(call), name=name, task_run_name=title, **TASK_OPTIONS)

    return decorate
