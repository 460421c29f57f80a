"""Progress on its way to the terminal and to Prefect's UI."""

import contextlib
import contextvars
import logging
import re
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.exceptions import MissingContextError

from shardmill.tasks.execution.meters import Meter, current_meter

_ARTIFACT_SECONDS = 2
_SLOW_SECONDS = 300
_SAMPLED_SECONDS = 3


@dataclass(frozen=True)
class Work:
    """A piece of work to show. `if_slow` is what to suggest when it will take over five minutes."""

    title: str
    total: int
    if_slow: str | None = None


class Listener:
    """Hears how a run is getting on, from any thread. This one, for deployed runs, shows nothing."""

    def progress(self, title: str, done: float, total: int) -> None:
        pass

    def say(self, message: str, level: int) -> None:
        pass


current_listener: ContextVar[Listener] = ContextVar("listener", default=Listener())  # noqa: B039 (no state)


def log(message: str, level: int = logging.INFO) -> None:
    """Into the run's log, if there is a run: a user may read the table after the flow has ended."""
    with contextlib.suppress(MissingContextError):
        get_run_logger().log(level, message)


def say(message: str, level: int = logging.WARNING) -> None:
    log(message, level)
    current_listener.get().say(message, level)


@contextlib.contextmanager
def metered(work: Work | None) -> Iterator[Meter]:
    """A meter for the tasks started in the block. Leaving it tells those still running to stop."""
    with contextlib.ExitStack() as stack:
        meter = Meter(stack.enter_context(_Display(work)).update) if work else Meter()
        token = current_meter.set(meter)
        try:
            yield meter
        finally:
            meter.stopped = True
            current_meter.reset(token)


class _Display:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._listener = current_listener.get()
        self._done = 0.0
        # The first progress starts the clock, which leaves out loading a model.
        self._first: tuple[float, float] | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._watch], daemon=True
        )

    def __enter__(self) -> "_Display":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._thread.join(timeout=1)

    def update(self, done: float) -> None:
        self._done = done
        if done and self._first is None:
            self._first = (time.monotonic(), done)
        self._listener.progress(self._work.title, done, self._work.total)

    def _watch(self) -> None:
        artifact, warned = None, self._work.if_slow is None
        while not (ended := self._ended.wait(_ARTIFACT_SECONDS)) or self._done:
            if not warned and (seconds := self._expected_seconds()) > _SLOW_SECONDS:
                say(f"{self._work.title} will take about {seconds / 60:,.0f} minutes. {self._work.if_slow}")
                warned = True
            percent = min(100.0, 100 * self._done / max(self._work.total, 1))
            with contextlib.suppress(Exception):  # a progress bar is no reason to fail a run
                if artifact is None:
                    key = re.sub("[^a-z0-9]+", "-", f"{self._work.title} progress")
                    artifact = create_progress_artifact(percent, key, self._work.title)
                else:
                    update_progress_artifact(artifact, percent)  # type: ignore[arg-type]
            if ended:
                return

    def _expected_seconds(self) -> float:
        if self._first is None:
            return 0
        elapsed, done = time.monotonic() - self._first[0], self._done - self._first[1]
        return elapsed * self._work.total / done if done > 0 and elapsed >= _SAMPLED_SECONDS else 0
