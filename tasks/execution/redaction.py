"""Keeps the passwords and signatures of URLs out of the logs and task states that Prefect stores."""

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from prefect.context import FlowRunContext

from shardmill.errors import InputError, ShardmillError
from shardmill.store.files import redact, redact_within

P = ParamSpec("P")
T = TypeVar("T")


def redacts_errors(function: Callable[P, T]) -> Callable[P, T]:
    """For a task, whose state quotes its error. The errors of HTTP clients quote the whole URL."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        redact_this_run()
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if redact(str(error)) == str(error):
                raise
            error.args = tuple(redact(each) if isinstance(each, str) else each for each in error.args)
            if redact(text := str(error)) == text:
                raise
            raise _stand_in(error)(redact(f"{type(error).__name__}: {text}")) from None

    return call


def _stand_in(error: Exception) -> type[Exception]:
    """A class that is retried, and ends a command, as the error would."""
    if type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp", "httpx")):
        return OSError
    kinds = (InputError, ShardmillError, PermissionError, FileNotFoundError, OSError)
    return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)


def redact_this_run() -> None:
    """Its logs from here on, and its parameters, which a user's own flow has sent as they were."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_redact_record)
    context = FlowRunContext.get()
    if context and (run := context.flow_run) and (clean := redact_within(run.parameters)) != run.parameters:
        run.parameters = clean
        context.client.update_flow_run(run.id, parameters=clean)


def _redact_record(record: logging.LogRecord) -> bool:
    if (clean := redact(message := record.getMessage())) != message:
        record.msg, record.args = clean, None
    if record.exc_info:
        trace = logging.Formatter().formatException(record.exc_info)
        if (clean := redact(trace)) != trace:
            record.exc_info, record.exc_text = None, clean
    return True
