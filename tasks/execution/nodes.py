"""What a Ray node must have in common with the flow, checked before it is given work."""

import os
import uuid
from typing import Any

from prefect import get_client
from prefect.context import SettingsContext, serialize_context

import shardmill
from shardmill.errors import InputError
from shardmill.preflight.needs import models_of
from shardmill.store import files
from shardmill.store.objects import SCRATCH, Store
from shardmill.tasks.support.state import Run


def check_nodes(run: Run, nodes: list[dict[str, Any]]) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    settings = serialize_context()["settings_context"]
    probe, paths = f"{SCRATCH}/probe-{uuid.uuid4().hex}", _local_inputs(run)
    run.store.write(probe, b"")
    try:
        answers = [
            ray.remote(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False))(
                problem_here
            ).remote(shardmill.__version__, run.store, probe, paths, settings)
            for node in nodes
        ]
        for node, answer in zip(nodes, answers, strict=True):
            try:
                problem = ray.get(answer)
            except ray.exceptions.RayTaskError as error:
                cause = str(error.cause).strip().splitlines()[-1]
                problem = f"can't run shardmill ({cause}); give it the same packages as this machine."
            except ray.exceptions.RayError:
                continue  # The node has left, and gets no work.
            if problem:
                raise InputError(files.redact(f"The Ray node {node['NodeManagerAddress']} {problem}"))
    finally:
        run.store.delete(probe)


def _local_inputs(run: Run) -> list[str]:
    """Folders of images and models. A list of URLs or an annotation file is read by the flow alone."""
    roots = [uri for source in run.recipe.sources for uri in (source.uri, getattr(source, "root", None))]
    paths = [files.local_path(uri) for uri in roots if uri and files.is_local(uri)]
    return [*filter(os.path.isdir, paths), *filter(os.path.exists, sorted(models_of(run.recipe)))]


def problem_here(version: str, store: Store, probe: str, paths: list[str], settings: dict[str, Any]) -> str:
    """Runs on the node, and gives an empty text if nothing is wrong."""
    if shardmill.__version__ != version:
        return f"has shardmill {shardmill.__version__}, not {version}; install the same on every node."
    try:
        if store.read(probe) is None:
            return f"does not see the store {store.url}; use S3, or a disk that every node mounts there."
        store.write(probe, b"")
    except Exception as error:  # each file system has errors of its own
        return f"can't use the store {store.url} ({error}); give every node credentials or a role for it."
    for path in paths:
        if not os.path.exists(path):
            return f"does not see {path}; mount it there on every node."
    with SettingsContext(**settings), get_client(sync_client=True) as client:
        if client.api_healthcheck():
            return f"can't reach Prefect at {client.api_url}; set PREFECT_API_URL to a server that it can."
    return ""
