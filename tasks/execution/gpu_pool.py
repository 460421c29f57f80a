"""Embed and neighbors as one flow run on a GPU pool, since work pools place flow runs and not tasks."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from pydantic import TypeAdapter

from shardmill.errors import DamagedError, InputError, ShardmillError
from shardmill.formats.base import Graph
from shardmill.outcome import Ledger
from shardmill.samples.features import FeatureSpec
from shardmill.store.ownership import delete_units, owned_units
from shardmill.store.results import Result, find_result, save_result
from shardmill.tasks.execution.child_runs import wait_for_child
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.support.caching import WouldComputeError
from shardmill.tasks.support.state import Graphs, Run
from shardmill.tasks.support.table import StoredTable

T = TypeVar("T")
_REPLY = "reply.json"


@dataclass(frozen=True)
class Request:
    """Without `vectors`, they are made first. The recipe's `main` features also get their graphs.

    With `output_graphs`, each beside its part's inputs, only those are searched.
    """

    run: Run
    table: StoredTable
    spec: FeatureSpec
    main: bool
    vectors: Result | None = None
    output_graphs: list[tuple[Graph, Result]] = field(default_factory=list)


@dataclass(frozen=True)
class Reply:
    """With a `problem`, the pool discarded corrupt cache entries, and the run must make them again."""

    ledger: Ledger
    vectors: Result | None = None
    graphs: Graphs | None = None
    problem: str = ""
    output_graphs: list[Result] = field(default_factory=list)


def if_stored(executor: Executor, work: Callable[[Executor], T]) -> T | None:
    """The answer of GPU work that the store has already, so that no pool or cluster is woken for it."""
    trial = Executor(replace(executor.run, dry=True), executor.stage, Ledger())
    try:
        answer = work(trial)
    except WouldComputeError:
        return None
    _absorb(executor, trial.ledger)
    return answer


def on_gpu_pool(executor: Executor, request: Request) -> Reply:
    store, deployment = request.run.store, request.run.recipe.compute.gpu_deployment or ""
    reply_to = f"cache/replies/{uuid.uuid4().hex}"
    # With `by_alias`, the recipe's secret URLs become references.
    sent = TypeAdapter(Request).dump_python(request, mode="json", by_alias=True)
    parameters = {"request": sent, "reply_to": reply_to}
    try:
        # The client sends a request again when its answer is lost, which must not start a second run.
        child = run_deployment(deployment, parameters=parameters, timeout=0, idempotency_key=reply_to)
    except (ObjectNotFound, ValueError) as error:
        raise InputError(
            f"compute.gpu_deployment: the Prefect server has no deployment {deployment}; "
            "make it with `shardmill deploy --gpu-pool`, or leave the key out."
        ) from error
    state = wait_for_child(child.id)  # type: ignore[union-attr]
    if not state.is_completed():
        raise ShardmillError(f"{state.message or state.name} ({deployment} ended as {state.name}.)")
    if (stored := find_result(store, reply_to)) is None:
        raise InputError(f"{deployment} left no answer in {store.url}; both pools must reach the same store.")
    reply = TypeAdapter(Reply).validate_json(stored.read(_REPLY))
    delete_units(store, owned_units(store, reply_to).get(reply_to, ()))
    executor.cached = False
    executor.book_time(setup_seconds=float("inf"))  # The pool has timed its work.
    _absorb(executor, reply.ledger)
    if reply.problem:
        raise DamagedError(store.url, f"had to be repaired: {reply.problem}")
    return reply


def save_reply(request: Request, reply: Reply, folder: str) -> None:
    save_result(request.run.store, folder, {_REPLY: TypeAdapter(Reply).dump_json(reply)})


def _absorb(executor: Executor, ledger: Ledger) -> None:
    for stage, entry in ledger.tally.items():
        executor.ledger.count(stage, **entry)
    executor.ledger.remember(ledger.uses, ledger.notes)
