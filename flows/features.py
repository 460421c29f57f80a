"""The flow that a GPU pool runs for the embed and neighbors stages."""

from collections.abc import Callable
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
from shardmill.tasks.output_graphs import compute_output_graphs
from shardmill.tasks.support.public import stage_task
from shardmill.tasks.support.recovery import discard_corrupt


@shardmill_flow("shardmill-features", "{request.run.recipe.name}: embed and neighbors")
def features(request: Request, reply_to: str | None = None) -> Reply:
    """Embed images and search their neighbours. The shardmill flow starts this one; don't run it by hand."""
    # A GPU pool needs no source's secret.
    request = replace(request, run=replace(request.run, recipe=resolved(request.run.recipe, only=["embed"])))
    if request.output_graphs:
        reply = _output_graphs(request)
    else:
        reply = Reply(Ledger(), request.vectors) if request.vectors else _embed(request)
    if request.main and not reply.problem:
        reply = _neighbors(request, reply)
    if reply_to:
        save_reply(request, reply, reply_to)
    return reply


@stage_task("embed")
def _embed(request: Request) -> Reply:
    def embed(executor: Executor) -> Reply:
        return Reply(
            executor.ledger, compute_vectors(executor, request.table, request.spec, main=request.main)
        )

    return _reply(request, "embed", Ledger(), embed)


@stage_task("neighbors")
def _neighbors(request: Request, embedded: Reply) -> Reply:
    def search(executor: Executor) -> Reply:
        vectors = embedded.vectors
        assert vectors
        table = request.table if request.vectors else with_vectors(executor, request.table, vectors)
        return Reply(executor.ledger, vectors, compute_graphs(executor, table, vectors))

    return _reply(request, "neighbors", embedded.ledger, search)


@stage_task("neighbors")
def _output_graphs(request: Request) -> Reply:
    def search(executor: Executor) -> Reply:
        return Reply(executor.ledger, output_graphs=compute_output_graphs(executor, request.output_graphs))

    return _reply(request, "neighbors", Ledger(), search)


def _reply(request: Request, stage: str, ledger: Ledger, work: Callable[[Executor], Reply]) -> Reply:
    """Only the run that asked can make a corrupt cache entry again, so the reply names the problem."""
    with session_for(request.run) as session:
        executor = Executor(request.run, stage, ledger, session.cluster)
        try:
            return work(executor)
        except ShardmillError as error:
            if not discard_corrupt(request.run.store, executor.errors or [error]):
                raise
            return Reply(ledger, problem=str(error))
        finally:
            executor.book_time()
