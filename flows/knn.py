"""k-NN over a file of features, as a flow."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any, Literal

from prefect import task
from prefect.cache_policies import NO_CACHE

from shardmill.errors import InputError
from shardmill.flows.decorator import shardmill_flow
from shardmill.knn.files import search_file
from shardmill.knn.graph import Exact
from shardmill.store import files
from shardmill.store.objects import Store
from shardmill.tasks.execution.redaction import redacts_errors


@task(name="search", cache_policy=NO_CACHE, persist_result=False)
@redacts_errors
def _search(
    features: str,
    out: str,
    k: int,
    metric: str,
    queries: str | None,
    dataset: str | None,
    device: str,
    exact: Exact,
) -> dict[str, Any]:
    folder, name = out.rsplit("/", 1)
    with contextlib.ExitStack() as stack:
        try:
            x = stack.enter_context(files.local_copy(features))
            asked = stack.enter_context(files.local_copy(queries)) if queries else None
        except FileNotFoundError as error:
            raise InputError(f"{error} does not exist; name a .npy or HDF5 file of features.") from error
        target = Path(out) if files.is_local(out) else stack.enter_context(Store(folder).scratch()) / name
        done = search_file(
            x, k=k, metric=metric, queries=asked, dataset=dataset, device=device, exact=exact, out=target
        )
        if not files.is_local(out):
            Store(folder).write(name, target)
    return dataclasses.asdict(done) | {"out": out}


@shardmill_flow("shardmill-knn")
def knn(
    features: str,
    out: str | None = None,
    k: int = 50,
    metric: Literal["l2", "cosine"] = "l2",
    *,
    queries: str | None = None,
    dataset: str | None = None,
    device: str = "auto",
    exact: bool | Literal["auto"] = True,
) -> dict[str, Any]:
    """Write the nearest neighbours of each row of a .npy or HDF5 file, local or on S3."""
    features = files.absolute(features)
    out = files.absolute(out or f"{os.path.splitext(features)[0]}.neighbors.h5")
    queries = queries and files.absolute(queries)
    if out in (features, queries):
        raise InputError(f"{out} is also an input; choose another file to write to.")
    return _search(features, out, k, metric, queries, dataset, device, exact)
