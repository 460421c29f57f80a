"""The subflow for the stages that want a GPU. It runs inline, or as a deployment on a GPU pool."""

import uuid
from dataclasses import dataclass

from prefect import flow
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from pydantic import TypeAdapter

from shardmill import embed
from shardmill.errors import InputError, ShardmillError
from shardmill.flows.states import fails_with_its_cause, wait_for_child
from shardmill.outcome import Ledger
from shardmill.recipe.stages import OwnFeatures
from shardmill.samples.features import FeatureSpec
from shardmill.store.results import Result, find_result, save_result
from shardmill.tasks import embed as embedding
from shardmill.tasks import neighbors
from shardmill.tasks.execution.executor import Crew, crew_for
from shardmill.tasks.execution.progress import Work
from shardmill.tasks.neighbors import Graphs
from shardmill.tasks.support.caching import Run, WouldComputeError
from shardmill.tasks.support.recovery import mend
from shardmill.tasks.support.table import Samples


@dataclass(frozen=True)
class Request:
    """Asks for the vectors of the kept samples. The recipe's `main` features also get their graphs."""

    run: Run
    samples: Samples
    spec: FeatureSpec
    main: bool

    @property
    def own(self) -> OwnFeatures | None:
        return self.run.recipe.embedding.own_features if self.main else None


@dataclass(frozen=True)
class Features:
    vectors: Result
    graphs: Graphs | None


@dataclass(frozen=True)
class Reply:
    """Without `features`, the subflow met the `problem`, mended it, and the run must start again."""

    features: Features | None
    ledger: Ledger
    problem: str = ""


class StartAgainError(ShardmillError):
    """Something stored proved wrong, and has been forgotten."""


@flow(
    name="shardmill-features",
    flow_run_name="{request.run.recipe.name}: embed and neighbors",
    persist_result=False,
)
@fails_with_its_cause
def features(request: Request, reply_to: str | None = None) -> Reply:
    """Embed images and search their neighbours. The shardmill flow starts this one; don't run it by hand."""
    with crew_for(request.run) as crew:
        try:
            reply = Reply(_compute(crew, request), crew.ledger)
        except ShardmillError as error:
            if not mend(request.run.store, crew.errors or [error]):
                raise
            reply = Reply(None, crew.ledger, str(error))
    if reply_to:
        save_result(request.run.store, reply_to, {"reply.json": TypeAdapter(Reply).dump_json(reply)})
    return reply


def _compute(crew: Crew, request: Request) -> Features:
    samples, spec = request.samples, request.spec
    cluster = crew.cluster if crew.cluster and not is_stored(request) else None
    if request.own:
        vectors = crew.one(embedding.match_own_vectors, samples=samples, own=request.own)
    else:
        # The plan settles `auto`, so it runs on the kind of worker that will embed.
        plan = crew.one(embedding.plan_embedding, gpu=bool(cluster), samples=samples, spec=spec)
        quicker = embed.quicker_setting(spec) if request.main else None
        advice = f"Ctrl-C keeps the parts that are done; {quicker or 'a GPU'} would be quicker."
        work = Work("embed", sum(part.size for part in plan.parts), advice)
        parts = [{"part": part, "spec": spec, "resolved": plan.resolved} for part in plan.parts]
        # One part already fills every core; from S3, a second one reads meanwhile.
        crew.each(embedding.embed_part, parts, 1 if request.run.store.is_local else 2, work, gpu=True)
        vectors = crew.one(embedding.join_vectors, samples=samples, spec=spec, resolved=plan.resolved)
    if not request.main:
        return Features(vectors, None)
    samples = Samples(samples.ingested, vectors)
    matrix = crew.one(neighbors.gather_matrix, samples=samples, vectors=vectors)
    work = Work("neighbors", matrix.summary["count"])
    blocks = neighbors.row_blocks(request.run, matrix, cluster.searchers()) if cluster else []
    searches = [{"matrix": matrix, "start": block.start, "stop": block.stop} for block in blocks]
    found = crew.each(neighbors.search_block, searches, 1, work, gpu=True)
    graph = crew.one(
        neighbors.build_graph, work, gpu=bool(cluster) and not found, matrix=matrix, blocks=found
    )
    to_train = crew.one(neighbors.search_train, gpu=bool(cluster), samples=samples, matrix=matrix)
    return Features(vectors, Graphs(matrix, graph, to_train))


def stored_features(request: Request, ledger: Ledger) -> Features:
    """Answer from the store alone, or count the missing work and raise WouldComputeError."""
    run = Run(request.run.recipe, request.run.store, request.run.refresh, dry=True)
    samples, spec = request.samples, request.spec
    if request.own:
        vectors = ledger.take("embed", embedding.match_own_vectors.function(run, samples, request.own))
    else:
        plan = ledger.take("embed", embedding.plan_embedding.function(run, samples, spec))
        ledger.count("embed", computed=sum(part.size for part in plan.parts))
        if plan.parts or plan.resolved is None:
            raise WouldComputeError("neighbors" if request.main else "write")
        vectors = embedding.join_vectors.function(run, samples, spec, plan.resolved).value
    if not request.main:
        return Features(vectors, None)
    samples = Samples(samples.ingested, vectors)
    matrix = neighbors.gather_matrix.function(run, samples, vectors).value
    graph = neighbors.build_graph.function(run, matrix, [])
    to_train = neighbors.search_train.function(run, samples, matrix).value
    return Features(vectors, Graphs(matrix, ledger.take("neighbors", graph), to_train))


def is_stored(request: Request) -> bool:
    try:
        stored_features(request, Ledger())
    except (WouldComputeError, ShardmillError):
        return False
    return True


def get_features(request: Request, ledger: Ledger) -> Features:
    deployment = request.run.recipe.compute.gpu_deployment
    reply = _on_gpu_pool(request, deployment) if deployment and not is_stored(request) else features(request)
    ledger.absorb(reply.ledger)
    if reply.features is None:
        raise StartAgainError(reply.problem)
    return reply.features


def _on_gpu_pool(request: Request, deployment: str) -> Reply:
    store, reply_to = request.run.store, f"cache/replies/{uuid.uuid4().hex}"
    parameters = {"request": TypeAdapter(Request).dump_python(request, mode="json"), "reply_to": reply_to}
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
    reply = TypeAdapter(Reply).validate_json(stored.read("reply.json"))
    store.delete(*store.list(reply_to))
    return reply
