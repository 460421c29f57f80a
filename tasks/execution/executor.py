"""Running a flow's tasks: where, how many at once, and the account of what they did."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from prefect.client.schemas.objects import TaskRunResult
from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from shardmill.outcome import Ledger
from shardmill.tasks.execution.cluster import Cluster
from shardmill.tasks.execution.meters import Meter
from shardmill.tasks.execution.progress import Work, metered
from shardmill.tasks.support.caching import Run, StageTask, Step

T = TypeVar("T")
Arguments = Mapping[str, Any]
_STOP_SECONDS = 2


class Crew:
    """Each call waits for its tasks, and draws their edges from the tasks of the call before."""

    def __init__(self, run: Run, stack: contextlib.ExitStack) -> None:
        self.run = run
        self.ledger = Ledger()
        self.errors: list[BaseException] = []
        self.cluster = Cluster(run, stack) if run.recipe.compute.ray else None
        self._threads = stack.enter_context(_thread_runner())
        self._before: list[PrefectFuture[Any]] = []

    def one(
        self, task: StageTask[T], work: Work | None = None, /, *, gpu: bool = False, **arguments: Any
    ) -> T:
        """Run one task beside the flow or, if it wants a `gpu` and there is a cluster, on that."""
        return self._call(task, [arguments], 1, work, spread=gpu, gpu=gpu)[0]

    def each(
        self, task: StageTask[T], parts: Sequence[Arguments], at_once: int, work: Work, *, gpu: bool = False
    ) -> list[T]:
        """Run a task for each part: over the cluster if there is one, else `at_once` at a time."""
        return self._call(task, parts, at_once, work, spread=True, gpu=gpu) if parts else []

    def _call(
        self,
        task: StageTask[T],
        parts: Sequence[Arguments],
        at_once: int,
        work: Work | None,
        *,
        spread: bool,
        gpu: bool,
    ) -> list[T]:
        cluster = self.cluster if spread else None
        # Prefect hangs edges on a parameter, and every task has `run`.
        edges: dict[str, set[Any]] = {"run": {TaskRunResult(id=done.task_run_id) for done in self._before}}
        futures: list[PrefectFuture[Any]] = []
        needs = cluster.needs(gpu=gpu) if cluster else {}

        def submit(arguments: Arguments) -> PrefectFuture[Any]:
            parameters = {"run": self.run, **arguments}
            if cluster:
                futures.append(cluster.submit(task.task, parameters, edges, needs))
            else:
                futures.append(self._threads.submit(task.task, parameters, dependencies=edges))
            return futures[-1]

        at_once = cluster.tasks_at_once() if cluster else at_once
        start = time.perf_counter()
        with metered(work) as meter:
            steps = self._gather(submit, parts, at_once, meter, task.stage, cluster)
        setup = max(step.setup_seconds for step in steps)
        self.ledger.count(task.stage, seconds=max(time.perf_counter() - start - setup, 0))
        self._before = futures
        return [step.value for step in steps]

    def _gather(
        self,
        submit: Callable[[Arguments], PrefectFuture[Any]],
        parts: Sequence[Arguments],
        at_once: int,
        meter: Meter,
        stage: str,
        cluster: Cluster | None,
    ) -> list[Step[Any]]:
        ended: queue.SimpleQueue[tuple[int, PrefectFuture[Any]]] = queue.SimpleQueue()
        steps: dict[int, Step[Any]] = {}
        errors: list[BaseException] = []
        # The limit on a host's connections is kept by each process, so on a cluster its parts take turns.
        held = {n for n, part in enumerate(parts) if cluster and getattr(part.get("part"), "follows", False)}
        ready = deque(number for number in range(len(parts)) if number not in held)
        running = 0
        while running or (ready and not errors):
            if ready and running < at_once and not errors:
                number = ready.popleft()
                submit(parts[number]).add_done_callback(_reporter(ended, number))
                running += 1
                continue
            number, future = ended.get()
            running -= 1
            if number + 1 in held:
                ready.appendleft(number + 1)
            try:
                steps[number] = step = cluster.result(future) if cluster else future.result()
            except Exception as error:
                errors.append(error)  # The parts in progress finish, and are kept.
                continue
            self.ledger.take(stage, step)
            if (part := parts[number].get("part")) is not None:
                meter.set(str(part), part.size)
        self.errors = errors
        if errors:
            raise errors[0]
        return [steps[number] for number in range(len(parts))]


@contextlib.contextmanager
def _thread_runner() -> Iterator[ThreadPoolTaskRunner[Any]]:
    runner: ThreadPoolTaskRunner[Any] = ThreadPoolTaskRunner().__enter__()
    try:
        yield runner
    finally:
        # Tasks outlast their call only after Ctrl-C or a cancel. One that is deep in a library can't be
        # stopped, and loses nothing by being left behind.
        closing = threading.Thread(target=runner.__exit__, args=(None, None, None), daemon=True)
        closing.start()
        closing.join(_STOP_SECONDS)


def _reporter(ended: queue.SimpleQueue[Any], number: int) -> Callable[[PrefectFuture[Any]], None]:
    return lambda future: ended.put((number, future))


@contextlib.contextmanager
def crew_for(run: Run) -> Iterator[Crew]:
    with contextlib.ExitStack() as stack:
        yield Crew(run, stack)
