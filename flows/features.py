"""The flow that a GPU pool runs for the embed and neighbors stages."""

from dataclasses import replace

from shardmill.errors import ShardmillError
from shardmill.flows.decorator import shardmill_flow
from shardmill.outcome import Ledger
from shardmill.recipe.secrets import resolved
from shardmill.tasks.embed import compute_vectors, with_vectors
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.gpu_pool import Reply, Request, save_reply
from shardmill.tasks.execution.session import session_for
from shardmill.tasks.neighbors import compute_graphs
from shardmill.tasks.support.recovery import discard_corrupt


@shardmill_flow("shardmill-features", "{request.run.recipe.name}: embed and neighbors")
def features(request: Request, reply_to: str | None = None) -> Reply:
    """Embed images and search their neighbours. The shardmill flow starts this one; don't run it by hand."""
    # A GPU pool needs no source's secret.
    request = replace(request, run=replace(request.run, recipe=resolved(request.run.recipe, only=["embed"])))
    with session_for(request.run) as session:
        executor = Executor(request.run, "embed", Ledger(), session.cluster)
        try:
            reply = _answer(executor, request)
        except ShardmillError as error:
            if not discard_corrupt(request.run.store, executor.errors or [error]):
                raise
            reply = Reply(executor.ledger, problem=str(error))
    if reply_to:
        save_reply(request, reply, reply_to)
    return reply


def _answer(executor: Executor, request: Request) -> Reply:
    table, vectors, graphs = request.table, request.vectors, None
    if vectors is None:
        vectors = compute_vectors(executor, table, request.spec, main=request.main)
        table = with_vectors(executor, table, vectors) if request.main else table
    with executor.counting_as("neighbors"):
        if request.main:
            graphs = compute_graphs(executor, table, vectors)
    return Reply(executor.ledger, vectors, graphs)
