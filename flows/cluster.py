"""Tasks on a Ray cluster."""

import contextlib
import functools
import os
from typing import Any

from prefect import Task
from prefect.futures import PrefectFuture

from shardmill.errors import InputError
from shardmill.recipe import Recipe


class Cluster:
    """Connects on first use, so that a run with nothing to do leaves the cluster alone."""

    def __init__(self, recipe: Recipe, stack: contextlib.ExitStack) -> None:
        self._recipe = recipe
        self._stack = stack

    @functools.cached_property
    def _runner(self) -> Any:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        from prefect_ray import RayTaskRunner

        # prefect-ray's own `address` would start a new cluster for "auto".
        options = {"address": self._recipe.compute.ray, "log_to_driver": False, "logging_level": "error"}
        try:
            return self._stack.enter_context(RayTaskRunner(init_kwargs=options))
        except (ConnectionError, ValueError) as error:
            raise InputError(
                f"compute.ray: no cluster answers at {self._recipe.compute.ray} ({error})"
            ) from error

    def _resource(self, name: str) -> int:
        import ray

        _ = self._runner
        return int(ray.cluster_resources().get(name, 0))

    def _uses_gpus(self) -> bool:
        device = self._recipe.embedding.device
        # Naming cuda asks for a GPU even while there is none, which is what makes an autoscaler add one.
        return device.startswith("cuda") or (device == "auto" and self._resource("GPU") > 0)

    def searchers(self) -> int:
        return max(1, self._resource("GPU" if self._uses_gpus() else "CPU"))

    def tasks_at_once(self) -> int:
        # More than can run, so that an autoscaler sees demand.
        return max(64, 4 * self._resource("CPU"))

    def submit(
        self, task: Task[..., Any], parameters: dict[str, Any], edges: dict[str, set[Any]], *, gpu: bool
    ) -> PrefectFuture[Any]:
        from prefect_ray.context import remote_options

        # Without max_calls=0, Ray ends a GPU worker after each task, and its model with it.
        options = {"num_gpus": 1, "max_calls": 0} if gpu and self._uses_gpus() else {"num_cpus": 1}
        with remote_options(**options):
            future: PrefectFuture[Any] = self._runner.submit(task, parameters, dependencies=edges)
        return future
