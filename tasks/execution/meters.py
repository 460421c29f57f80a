"""How tasks in the flow's own process report progress, and learn that they should stop."""

import threading
from collections.abc import Callable
from contextvars import ContextVar

from shardmill.errors import ShardmillError


class Meter:
    """The progress of one piece of work, which may have many parts."""

    def __init__(self, on_change: Callable[[float], None] = lambda done: None) -> None:
        self.stopped = False
        self._on_change = on_change
        self._done: dict[str, float] = {}
        self._total = 0.0
        self._lock = threading.Lock()

    def set(self, part: str, done: float) -> None:
        if self.stopped:
            raise ShardmillError("The run was stopped.")
        with self._lock:
            self._total += done - self._done.get(part, 0)
            self._done[part] = done
            self._on_change(self._total)

    def counter(self, part: str) -> Callable[[int], None]:
        """A callback that takes increments. A part that is tried again starts from nothing."""
        self.set(part, 0)
        return lambda count: self.set(part, self._done[part] + count)


# Task threads inherit it. On another machine it is unset, and the flow counts whole parts.
current_meter: ContextVar[Meter] = ContextVar("meter")


def meter() -> Meter:
    return current_meter.get(None) or Meter()
