"""One stage's work: its parts on a task runner, and the account of what was computed and reused."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from prefect import Task
from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from shardmill.outcome import Ledger
from shardmill.tasks.execution.cluster import Cluster
from shardmill.tasks.execution.meters import Meter
from shardmill.tasks.execution.progress import Work, metered
from shardmill.tasks.execution.retries import mark_retried
from shardmill.tasks.support.caching import Outcome, WouldComputeError
from shardmill.tasks.support.state import Run

T = TypeVar("T")
Arguments = Mapping[str, Any]
Submit = Callable[[Task[..., Any], dict[str, Any]], PrefectFuture[Any]]
_STOP_SECONDS = 2


class Executor:
    """`cached` stays true while nothing is computed. `errors` has those of all the parts that failed."""

    def __init__(self, run: Run, stage: str, ledger: Ledger, cluster: Cluster | None = None) -> None:
        self.run = run
        self.stage = stage
        self.ledger = ledger
        self.cluster = cluster
        self.cached = True
        self.errors: list[BaseException] = []
        self._clock = time.perf_counter()

    def take(self, outcome: Outcome[T]) -> T:
        self.ledger.count(self.stage, outcome.computed, outcome.reused)
        self.ledger.remember(outcome.uses, outcome.notes)
        self.cached &= outcome.cached
        return outcome.value

    def book_time(self, setup_seconds: float = 0.0) -> None:
        """Add the time since the last booking to the stage's, less what went on loading a model."""
        start, self._clock = self._clock, time.perf_counter()
        if not self.run.dry:
            self.ledger.count(self.stage, seconds=max(self._clock - start - setup_seconds, 0))

    @contextlib.contextmanager
    def counting_as(self, stage: str) -> Iterator[None]:
        """For a stage that has another's work done, such as an output that needs its own vectors."""
        self.book_time()
        own, self.stage = self.stage, stage
        try:
            yield
        finally:
            self.book_time()
            self.stage = own

    def on_gpu(self, task: Task[..., Any], work: Work | None = None, /, **arguments: Any) -> Any:
        """Call one function where the GPUs are: on the cluster, or else here."""
        if self.cluster:
            return self.map(task, [arguments], 1, work, gpu=True)[0]
        with metered(None if self.run.dry else work):
            outcome = task.fn(self.run, **arguments)
        self.book_time(outcome.setup_seconds)
        return self.take(outcome)

    def map(
        self,
        task: Task[..., Any],
        parts: Sequence[Arguments],
        at_once: int,
        work: Work | None,
        *,
        gpu: bool = False,
    ) -> list[Any]:
        """Run a task for each part: over the cluster if there is one, else `at_once` at a time on threads."""
        if not parts:
            return []
        if self.run.dry:
            raise WouldComputeError
        runner = self.cluster.submitting(gpu=gpu) if self.cluster else _on_threads()
        with runner as submit, metered(work) as meter:
            at_once = self.cluster.tasks_at_once() if self.cluster else at_once
            outcomes = self._gather(
                lambda part: submit(task, {"run": self.run, **part}), parts, at_once, meter
            )
        self.book_time(max(outcome.setup_seconds for outcome in outcomes))
        return [outcome.value for outcome in outcomes]

    def _gather(
        self,
        submit: Callable[[Arguments], PrefectFuture[Any]],
        parts: Sequence[Arguments],
        at_once: int,
        meter: Meter,
    ) -> list[Outcome[Any]]:
        """Unlike a runner's `map`, this submits as parts end, so that the first failure stops the rest."""
        ended: queue.SimpleQueue[tuple[int, PrefectFuture[Any]]] = queue.SimpleQueue()
        outcomes: dict[int, Outcome[Any]] = {}
        # The limit on a host's connections is kept by each process, so on a cluster its parts run in order.
        follows = [getattr(part.get("part"), "follows", False) for part in parts]
        held = {number for number in range(len(parts)) if self.cluster and follows[number]}
        ready = deque(number for number in range(len(parts)) if number not in held)
        running = 0
        while running or (ready and not self.errors):
            if ready and running < at_once and not self.errors:
                number = ready.popleft()
                submit(parts[number]).add_done_callback(_reporter(ended, number))
                running += 1
                continue
            number, future = ended.get()
            running -= 1
            if number + 1 in held:
                ready.appendleft(number + 1)
            try:
                outcomes[number] = self.cluster.result(future) if self.cluster else future.result()
            except Exception as error:
                self.errors.append(error)  # The parts in progress finish, and are kept.
                continue
            self.take(outcomes[number])
            if (part := parts[number].get("part")) is not None:
                meter.set(str(part), part.size)
        if self.errors:
            mark_retried(self.errors[0])
            raise self.errors[0]
        return [outcomes[number] for number in range(len(parts))]


@contextlib.contextmanager
def _on_threads() -> Iterator[Submit]:
    """Not the flow's own runner: a stage may hold its last thread, and would wait for itself."""
    runner: ThreadPoolTaskRunner[Any] = ThreadPoolTaskRunner().__enter__()
    try:
        yield runner.submit
    finally:
        # Tasks outlast their stage only after Ctrl-C or a cancel. One that is deep in a library can't be
        # stopped, and loses nothing by being left behind.
        closing = threading.Thread(target=runner.__exit__, args=(None, None, None), daemon=True)
        closing.start()
        closing.join(_STOP_SECONDS)


def _reporter(ended: queue.SimpleQueue[Any], number: int) -> Callable[[PrefectFuture[Any]], None]:
    return lambda future: ended.put((number, future))
