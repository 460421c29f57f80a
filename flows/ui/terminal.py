"""Progress bars and messages on stderr, in place of Prefect's log lines."""

import contextlib
import logging
from collections.abc import Iterator

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from shardmill.tasks.execution.progress import Listener, current_listener


class _Rate(ProgressColumn):
    def render(self, task: Task) -> Text:
        speed = task.finished_speed or task.speed
        return Text(f"{speed:,.{int(speed < 10)}f}/s" if speed else "", style="progress.data.speed")


class _Bars(Listener):
    def __init__(self, bars: Progress) -> None:
        self._bars = bars
        self._tasks: dict[tuple[str, int], TaskID] = {}

    def progress(self, title: str, done: float, total: int) -> None:
        if (title, total) not in self._tasks:
            self._tasks[title, total] = self._bars.add_task(title, total=total)
        self._bars.update(self._tasks[title, total], completed=min(done, total))

    def say(self, message: str, level: int) -> None:
        style = "yellow" if level >= logging.WARNING else ""
        self._bars.console.print(Text(message, style=style), soft_wrap=True)


@contextlib.contextmanager
def progress_on_stderr() -> Iterator[None]:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        _Rate(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(
        *columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4
    ) as bars:
        token = current_listener.set(_Bars(bars))
        try:
            with _without_prefects_console():
                yield
        finally:
            current_listener.reset(token)


@contextlib.contextmanager
def _without_prefects_console() -> Iterator[None]:
    """The server still gets the log."""
    import prefect.main  # noqa: F401 (importing it sets up Prefect's logging)
    from prefect.logging.handlers import PrefectConsoleHandler

    loggers = [logging.getLogger(name) for name in ("", "prefect", "prefect.flow_runs", "prefect.task_runs")]
    handlers = {
        each for logger in loggers for each in logger.handlers if isinstance(each, PrefectConsoleHandler)
    }

    def is_not_prefects(record: logging.LogRecord) -> bool:
        return not record.name.startswith("prefect")

    for handler in handlers:
        handler.addFilter(is_not_prefects)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_not_prefects)
