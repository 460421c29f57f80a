"""What shardmill's flows have in common."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Flow, get_run_logger
from prefect.states import Failed

from shardmill.errors import ShardmillError
from shardmill.store.files import redact, redact_within
from shardmill.tasks.execution.heartbeats import heartbeats
from shardmill.tasks.execution.redaction import redact_this_run

P = ParamSpec("P")
T = TypeVar("T")


class _Flow(Flow):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What the server stores of a call. The function still gets the arguments themselves."""
        return redact_within(super().serialize_parameters(parameters))


def shardmill_flow(name: str, run_name: str | None = None) -> Callable[[Callable[P, T]], Flow[P, T]]:
    """A flow that tells the server no secret, sends heartbeats, and fails with its cause as the message."""

    def decorate(function: Callable[P, T]) -> Flow[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            redact_this_run()
            with heartbeats():
                try:
                    return function(*args, **kwargs)
                except Exception as error:
                    return _failed(error)

        return _Flow(call, name=name, flow_run_name=run_name, persist_result=False)

    return decorate


def _failed(error: Exception) -> Any:
    """The flow's caller still gets the error, but the UI shows no preamble before the cause."""
    on_purpose = isinstance(error, ShardmillError)
    cause = redact(str(error) if on_purpose else f"{type(error).__name__}: {error}")
    get_run_logger().error(cause, exc_info=not on_purpose)
    return Failed(message=cause, data=error)
