"""Tasks that use a GPU where there is one."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from prefect import Task

from shardmill.cores import gpu_problems
from shardmill.errors import InputError
from shardmill.tasks.execution.retries import part_task
from shardmill.tasks.support.caching import Outcome
from shardmill.tasks.support.state import Run


def gpu_task(title: str) -> Callable[[Callable[..., Outcome[Any]]], Task[..., Any]]:
    """A `part_task` for which a GPU that torch can't use is an error on a GPU pool, and a note elsewhere."""

    def decorate(function: Callable[..., Outcome[Any]]) -> Task[..., Any]:
        @functools.wraps(function)
        def call(run: Run, *args: Any, **kwargs: Any) -> Outcome[Any]:
            device = "cpu" if run.dry else run.recipe.embedding.device
            # With a pool, only the pool computes.
            if run.recipe.compute.gpu_deployment and (problems := gpu_problems(device)):
                raise InputError(f"On the GPU pool, {problems[0]}")
            outcome = function(run, *args, **kwargs)
            notes = [] if outcome.cached else [f"A GPU stayed idle: {text}" for text in gpu_problems(device)]
            return replace(outcome, notes=[*outcome.notes, *notes])

        return part_task(title)(call)

    return decorate
