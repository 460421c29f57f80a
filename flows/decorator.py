"""What shardmill's flows have in common."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from prefect import Flow, get_run_logger
from prefect.context import FlowRunContext
from prefect.exceptions import ParameterTypeError
from prefect.logging.handlers import APILogHandler
from prefect.states import Failed

from shardmill.errors import InputError, ShardmillError
from shardmill.flows.server.own_runs import label_this_run
from shardmill.recipe.loading import make_recipe
from shardmill.store.files import redact, redact_within
from shardmill.tasks.execution.heartbeats import heartbeats
from shardmill.tasks.execution.redaction import redact_this_run

P = ParamSpec("P")
T = TypeVar("T")


class _Flow(Flow):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What the server stores of a call. The function still gets the arguments themselves."""
        return redact_within(super().serialize_parameters(parameters))

    def validate_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Bad ones give way to their error, so that the run starts, and fails as for any bad input."""
        try:
            return super().validate_parameters(parameters)
        except ParameterTypeError as error:
            return dict.fromkeys(parameters, _explained(error, parameters.get("recipe")))


def _explained(error: ParameterTypeError, recipe: object) -> InputError:
    try:
        if isinstance(recipe, Mapping):
            make_recipe(recipe, (), None)
    except InputError as as_the_command_says:
        return as_the_command_says
    return InputError(redact(" ".join(str(error).replace("\n - ", " ").split())))


def shardmill_flow(name: str, run_name: str | None = None) -> Callable[[Callable[P, T]], Flow[P, T]]:
    """A flow that tells the server no secret, sends heartbeats, and fails with its cause as the message."""

    def decorate(function: Callable[P, T]) -> Flow[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            logging.getLogger("prefect.flow_runs").addFilter(_is_no_traceback_of_ours)
            redact_this_run()
            label_this_run()
            with heartbeats():
                try:
                    for argument in (*args, *kwargs.values()):
                        if isinstance(argument, InputError):
                            raise argument
                    return function(*args, **kwargs)
                except Exception as error:
                    return _failed(error)

        naming = (lambda: _run_name(run_name)) if run_name else None
        return _Flow(call, name=name, flow_run_name=naming, persist_result=False)

    return decorate


def _run_name(template: str) -> str:
    context: Any = FlowRunContext.get()
    is_refused = any(isinstance(value, InputError) for value in context.parameters.values())
    return str(context.flow_run.name) if is_refused else template.format(**context.parameters)


def _failed(error: Exception) -> Any:
    """The flow's caller still gets the error, but the UI shows no preamble before the cause."""
    on_purpose = isinstance(error, ShardmillError)
    cause = redact(str(error) if on_purpose else f"{type(error).__name__}: {error}")
    get_run_logger().error(cause, exc_info=not on_purpose)
    # The UI stops asking for the log once it sees the run's end.
    APILogHandler().flush()
    return Failed(message=cause, data=error)


def _is_no_traceback_of_ours(record: logging.LogRecord) -> bool:
    """Prefect logs the error of a deployed run once more, as unexpected."""
    is_ours = record.exc_info and isinstance(record.exc_info[1], ShardmillError)
    return not (is_ours and str(record.msg).startswith("Engine execution exited"))
