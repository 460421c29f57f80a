"""A stage as a Prefect task that anyone's flow can call or submit."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.context import TaskRunContext
from prefect.transactions import Transaction, get_transaction

from shardmill.errors import InputError
from shardmill.tasks.execution.redaction import redacts_errors
from shardmill.tasks.execution.retries import TASK_OPTIONS
from shardmill.tasks.support.dry_runs import draft_store
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import run_stage
from shardmill.tasks.support.state import RunState

P = ParamSpec("P")
T = TypeVar("T")


class _StageTask(Task):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A dry run has no Prefect server.
        return self.fn(*args, **kwargs) if draft_store() else super().__call__(*args, **kwargs)


def stage_task(title: str) -> Callable[[Callable[P, T]], Task[P, T]]:
    return lambda function: _StageTask(
        redacts_errors(function), name=title, task_run_name=title, **TASK_OPTIONS
    )


def advance(name: str, samples: Samples) -> RunState:
    """Run a stage as the work of the current task, which ends as Cached if nothing was computed."""
    if not isinstance(samples, Samples):
        raise InputError(
            f"The {name} stage was given a {type(samples).__name__}; give it the samples that the task "
            "before it returned. A task of your own must return them too."
        )
    state, cached = run_stage(name, samples.state)
    # Prefect calls a task Cached if its transaction is committed by the time that it returns.
    if cached and isinstance(transaction := get_transaction(), Transaction) and transaction.key is None:
        transaction.commit()
        # The UI's timeline shows a task's name, and colours Cached as it does Completed.
        if (context := TaskRunContext.get()) and isinstance(context.task, _StageTask):
            context.task_run.name += " (cached)"
    return state
