"""The main flow: list, ingest, embed, neighbors, audit, select, write, publish."""

import time
from collections.abc import Callable
from typing import Annotated, Any

from prefect import flow, get_run_logger
from pydantic import Field

from shardmill.cores import core_count
from shardmill.errors import InputError, ShardmillError
from shardmill.flows.features import Features, Request, StartAgainError, get_features
from shardmill.flows.states import fails_with_its_cause, skip_missed_runs
from shardmill.flows.ui.form import AsForm
from shardmill.outcome import Ledger, RunResult, Stage, facts_of
from shardmill.preflight import needs
from shardmill.preflight.checks import check_before_work, checked_stages
from shardmill.recipe import Recipe
from shardmill.recipe.loading import settled
from shardmill.store import gc
from shardmill.store.history import History
from shardmill.store.leases import announce_run
from shardmill.store.objects import open_store
from shardmill.store.results import Result
from shardmill.store.versions import SAMPLES
from shardmill.tasks import audit as curating
from shardmill.tasks import ingest as ingesting
from shardmill.tasks import list as listing
from shardmill.tasks import publish as publishing
from shardmill.tasks import write as writing
from shardmill.tasks.execution.executor import Crew, crew_for
from shardmill.tasks.execution.progress import Work, say
from shardmill.tasks.support import artifacts, naming
from shardmill.tasks.support.caching import Run, idle_task
from shardmill.tasks.support.naming import Named, Selection
from shardmill.tasks.support.recovery import mend
from shardmill.tasks.support.table import Samples

# Each pass mends all the damage that it meets, but a pass stops at the first stage that meets any.
_MOST_PASSES = 12
_IDLE = [idle_task("embed"), idle_task("neighbors")]


@flow(name="shardmill", flow_run_name="{recipe.name}", persist_result=False)
@fails_with_its_cause
def build(
    recipe: Annotated[Recipe, AsForm()],
    refresh: Annotated[
        list[Stage], Field(description="Stages to compute again, whatever the cache holds.")
    ] = [],  # noqa: B006
) -> RunResult:
    """Turn raw images into a curated, balanced, versioned dataset."""
    skip_missed_runs()
    recipe = settled(recipe)
    check_before_work(recipe)
    run = Run(recipe, open_store(recipe.store), checked_stages(refresh))
    with announce_run(
        run.store, recipe.name, on_wait=lambda: say("Waiting for gc to finish with the store.")
    ):
        result = _until_whole(run)
    if recipe.keep_last:
        _free_old_versions(run, recipe.keep_last, result.notes)
    for line in [*(f"{title}: {value}" for title, value in facts_of(result)), *result.notes]:
        get_run_logger().info(line)
    artifacts.show_summary(recipe.name, str(result.uri), facts_of(result), result.notes)
    return result


def _until_whole(run: Run) -> RunResult:
    """Go through the stages, and again after finding a damaged cache object or a changed image."""
    abandoned = Ledger()
    for passes_left in reversed(range(_MOST_PASSES)):
        with crew_for(run) as crew:
            try:
                return _stages(crew, abandoned)
            except ShardmillError as error:
                mended = isinstance(error, StartAgainError) or mend(run.store, crew.errors or [error])
                if not (mended and passes_left):
                    raise
                get_run_logger().warning("Starting again, with what is whole reused: %s", error)
                crew.ledger.after(abandoned)
                abandoned = crew.ledger
    raise AssertionError("unreachable")


def _stages(crew: Crew, abandoned: Ledger) -> RunResult:
    run, ledger, listed_at = crew.run, crew.ledger, time.time()
    listed = crew.one(listing.list_sources)
    samples = _ingest(crew, listed.only(SAMPLES))

    main = None
    if needs.needs_main_features(run.recipe):
        main = get_features(Request(run, samples, run.recipe.embedding.spec, main=True), ledger)
        samples = Samples(samples.ingested, main.vectors)
    else:
        for idle in _IDLE:
            crew.one(idle)
    graphs = main.graphs if main else None

    audited = crew.one(curating.audit_samples, samples=samples, graphs=graphs)
    samples = samples.under(audited)
    classes = listed.summary["classes"]
    samples = samples.under(
        crew.one(curating.select_samples, samples=samples, graphs=graphs, classes=classes)
    )

    if set(needs.carried_specs(run.recipe)) - {run.recipe.embedding.spec}:
        crew.one(writing.check_outputs, samples=samples, listing=listed)
    selection = selection_of(run, samples, listed, main, lambda request: get_features(request, ledger))
    named = crew.one(naming.name_version, selection=selection)
    outputs = _write(crew, selection, named)
    provenance = publishing.Provenance(listed_at, ledger.uses, ledger.notes)
    published = crew.one(
        publishing.publish_version,
        selection=selection,
        graphs=graphs,
        named=named,
        outputs=outputs,
        provenance=provenance,
    )
    history = History(run.store, run.recipe.name)
    artifacts.announce_version(history, named.version, published.counts, ledger.notes)
    if published.is_new:
        artifacts.show_pictures(run, selection)
    ledger.after(abandoned)
    return RunResult(
        name=run.recipe.name,
        version=named.version,
        uri=published.uri,
        counts=published.counts,
        stages=ledger.stages,
        splits=published.splits,
        label_agreement=audited.summary["label_agreement"],
        notes=ledger.notes,
        published=published.is_new,
    )


def _ingest(crew: Crew, listed: Result) -> Samples:
    plan = crew.one(ingesting.plan_ingest, listing=listed)
    work = Work("ingest", sum(part.size for part in plan.parts))
    crew.each(ingesting.ingest_part, [{"part": part} for part in plan.parts], plan.at_once, work)
    return Samples(crew.one(ingesting.join_ingested, listing=listed, unread=[]))


def selection_of(
    run: Run, samples: Samples, listed: Result, main: Features | None, get: Callable[[Request], Features]
) -> Selection:
    """The chosen samples, with the vectors that their outputs declare."""
    carried = [
        (
            spec,
            (
                main
                if main and spec == run.recipe.embedding.spec
                else get(Request(run, samples, spec, main=False))
            ).vectors,
        )
        for spec in needs.carried_specs(run.recipe)
    ]
    return Selection(samples, listed, carried)


def _write(crew: Crew, selection: Selection, named: Named) -> list[Result]:
    finished, repairs = [], named.target.repairs
    workers = crew.run.recipe.compute.workers or min(core_count(), 16)
    for output in crew.run.recipe.outputs:
        if repairs is not None and not any(path.startswith(f"{output.format}/") for path in repairs):
            crew.one(writing.reuse_output, named=named, output=output)
            continue
        shared: dict[str, Any] = {"listing": selection.listing, "named": named, "output": output}
        parts = crew.one(writing.plan_output, selection=selection, named=named, output=output)
        unwritten = [part for part in parts if part.inputs]
        work = Work(f"write {output.format}", sum(part.size for part in unwritten))
        crew.each(
            writing.write_part,
            [shared | {"part": part, "inputs": part.inputs} for part in unwritten],
            workers,
            work,
        )
        finished.append(crew.one(writing.finish_output, parts=parts, **shared))
    return finished


def _free_old_versions(run: Run, keep_last: int, notes: list[str]) -> None:
    days = run.recipe.keep_days
    policy = gc.Policy(keep_last, days, unfinished_days=max(days, 7), dataset=run.recipe.name)
    try:
        if versions := gc.collect(run.store, policy, delete=True).versions:
            notes.append(f"keep_last deleted {', '.join(versions)}.")
    except InputError as error:  # a newer release shares the store, and the version is published all the same
        notes.append(f"keep_last deleted nothing: {error}")
