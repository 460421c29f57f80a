"""Tasks on a Ray cluster."""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from prefect import Task
from prefect.futures import PrefectFuture

from shardmill.errors import InputError, ShardmillError
from shardmill.tasks.execution.nodes import check_nodes
from shardmill.tasks.support.state import Run

_CLIENT_PORT = 10001
_CONNECT_SECONDS = 10
_JOIN_TRIES = 4
_STOP_SECONDS = 5
_MOST_CORES = 16


class Cluster:
    """Connects on first use, so that a run with nothing to do leaves the cluster alone."""

    def __init__(self, run: Run, stack: contextlib.ExitStack) -> None:
        self._run = run
        self._stack = stack
        self._checked: set[str] = set()

    @functools.cached_property
    def _runner(self) -> Any:
        from prefect_ray import RayTaskRunner

        self._stack.enter_context(_connected(self._run.recipe.compute.ray or "auto"))
        return self._stack.enter_context(RayTaskRunner())

    def _nodes(self) -> list[dict[str, Any]]:
        """The nodes that can be given a task. Each has been checked, those that joined in mid-run too."""
        import ray

        _ = self._runner
        nodes = [node for node in ray.nodes() if node["Alive"] and {"CPU", "GPU"} & node["Resources"].keys()]
        if new := [node for node in nodes if node["NodeID"] not in self._checked]:
            check_nodes(self._run, new)
            self._checked.update(node["NodeID"] for node in new)
        return nodes

    def _resources(self) -> list[dict[str, float]]:
        return [node["Resources"] for node in self._nodes()]

    def needs(self, *, gpu: bool) -> dict[str, int]:
        """What a task asks of Ray, which states its cores in OMP_NUM_THREADS."""
        return heavy_share(self._resources(), self._run.recipe.embedding.device) if gpu else {"num_cpus": 1}

    def searchers(self) -> int:
        needs = self.needs(gpu=True)
        name, share = ("GPU", 1) if "num_gpus" in needs else ("CPU", needs["num_cpus"])
        return max(1, sum(int(node.get(name, 0)) // share for node in self._resources()))

    def tasks_at_once(self) -> int:
        # More than can run, so that an autoscaler sees demand.
        return max(32, 2 * int(sum(node.get("CPU", 0) for node in self._resources())))

    @contextlib.contextmanager
    def submitting(self, *, gpu: bool) -> Iterator[Callable[[Task[..., Any], dict[str, Any]], Any]]:
        """A way to submit tasks. Those that still run when the block ends are stopped."""
        from prefect_ray.context import remote_options

        submitted: list[Any] = []

        def submit(task: Task[..., Any], parameters: dict[str, Any]) -> PrefectFuture[Any]:
            # A process stays on the GPU that it first saw, and its next task might be given another.
            with remote_options(**needs, max_calls=int("num_gpus" in needs)):
                future = self._runner.submit(task, parameters)
            submitted.append(future.wrapped_future)
            return future

        # Ray prints its news, of a dead worker say, to stdout, which is for the run's result.
        with contextlib.redirect_stdout(sys.stderr):
            needs = self.needs(gpu=gpu)
            try:
                yield submit
            finally:
                _stop(submitted)

    def result(self, future: Any) -> Any:
        """The answer of a task that has ended, or its own error."""
        from ray.exceptions import RayError

        try:
            return future.result()
        except Exception as error:
            self._nodes()  # A node that has just joined without the store would be the true cause.
            if not isinstance(error, RayError):
                raise
            cause = str(getattr(error, "cause", error)).strip().partition("\n")[0]
            raise ShardmillError(
                f"Ray could not finish a task: {cause} Run again to resume; a worker may be short of memory."
            ) from error


def _stop(submitted: list[Any]) -> None:
    """Only Ctrl-C or a cancel leaves any running. Ray interrupts them, so that they record how they ended."""
    import ray

    if submitted and (tasks := ray.wait(submitted, num_returns=len(submitted), timeout=0.1)[1]):
        for task in tasks:
            ray.cancel(task)
        for task in ray.wait(tasks, num_returns=len(tasks), timeout=_STOP_SECONDS)[1]:
            ray.cancel(task, force=True)


def heavy_share(nodes: list[dict[str, float]], device: str) -> dict[str, int]:
    """What an embed or k-NN task asks for, so that it fits on each of the nodes that it may run on."""
    if device.startswith("cuda:"):
        raise InputError(f"embed.device is {device}, but Ray picks each task's GPU; use cuda or auto.")
    cores_a_gpu = [int(node.get("CPU", 0) // node["GPU"]) for node in nodes if node.get("GPU")]
    # Naming cuda asks for a GPU even while there is none, which is what makes an autoscaler add one.
    if device == "cuda" or (device == "auto" and cores_a_gpu):
        return {"num_gpus": 1, "num_cpus": min(*cores_a_gpu or [1], _MOST_CORES)}
    # Each task holds a model or all the features, so they are few; with two, one reads while one computes.
    halves = [int(node["CPU"] // 2) for node in nodes if node.get("CPU")]
    return {"num_cpus": max(1, min(*halves or [1], _MOST_CORES))}


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    """A connection that the caller's program or an outer flow has made is used, and left open."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if ray.is_initialized():
        yield
        return
    on_cancel = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":
            _knock(address)
        _join(address)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        cause = str(error).strip().rpartition("\n")[2].rstrip(".")
        raise InputError(
            f"compute.ray: can't join a cluster at {address} ({cause}); "
            f"give ray://HOST:{_CLIENT_PORT}, or auto on one of its nodes."
        ) from error
    # Ray replaces the handler through which Prefect cancels a run.
    if on_cancel is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_cancel)
    try:
        yield
    finally:
        ray.shutdown()


def _join(address: str) -> None:
    import ray

    for tries_left in reversed(range(_JOIN_TRIES)):
        try:
            ray.init(address, log_to_driver=False, logging_level="error")
            return
        except ConnectionAbortedError:
            # The head starts a process for each ray:// client, and now and then that doesn't come up in time.
            ray.shutdown()
            if not tries_left:
                raise


def _knock(address: str) -> None:
    """Ray itself would try a dead address for many minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    port = url.port or (_CLIENT_PORT if url.scheme else None)
    if url.scheme not in ("", "ray") or not url.hostname or not port:
        raise ValueError("that is not a Ray address")
    socket.create_connection((url.hostname, port), _CONNECT_SECONDS).close()
