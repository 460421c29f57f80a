"""What a run holds between its stages, in anyone's flow: a lease against gc, and its Ray connection."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from prefect.context import FlowRunContext

from shardmill.store.leases import announce_run
from shardmill.store.local_copies import keeping_copies
from shardmill.store.spool import spooling
from shardmill.tasks.execution.cluster import Cluster
from shardmill.tasks.execution.progress import say
from shardmill.tasks.support.state import Run


class Session:
    def __init__(self, run: Run) -> None:
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(
            announce_run(run.store, run.recipe.name, lambda: say("Waiting for gc to finish with the store."))
        )
        if not run.store.is_local:
            self._stack.enter_context(keeping_copies())
        self.cluster = Cluster(run, self._stack) if run.recipe.compute.ray else None
        self.stages_running = 0

    def close(self) -> None:
        self._stack.close()


# By flow run, store, dataset and cluster.
_open: dict[tuple[UUID, str, str, str | None], Session] = {}
_lock = threading.RLock()


@contextlib.contextmanager
def session_for(run: Run) -> Iterator[Session]:
    """It lasts until the flow run ends. Where that is out of sight, on a worker, it lasts for the block."""
    if (key := _key(run)) is None:
        with contextlib.closing(Session(run)) as session, spooling():
            yield session
        return
    with _lock:
        if key not in _open:
            _open[key] = Session(run)
            _watch_the_flow()
        session = _open[key]
        session.stages_running += 1
    try:
        with spooling():
            yield session
    finally:
        with _lock:
            session.stages_running -= 1


def end_session(run: Run) -> None:
    """Let go of the store, unless another branch of the flow is at work in it. A later stage starts anew."""
    with _lock:
        if (key := _key(run)) in _open and not _open[key].stages_running:
            _open.pop(key).close()


def _key(run: Run) -> tuple[UUID, str, str, str | None] | None:
    context = FlowRunContext.get()
    if not (context and context.flow and context.flow_run) or context.detached:
        return None
    return context.flow_run.id, run.store.url, run.recipe.name, run.recipe.compute.ray


def _watch_the_flow() -> None:
    flow: Any = getattr(FlowRunContext.get(), "flow", None)
    if release_the_store not in flow.on_completion_hooks:
        for register in (flow.on_completion, flow.on_failure, flow.on_crashed, flow.on_cancellation):
            register(release_the_store)


def release_the_store(flow: Any, flow_run: Any, state: Any) -> None:
    with _lock:
        for key in [key for key in _open if key[0] == flow_run.id]:
            _open.pop(key).close()
