"""A dry run: what a run would reuse, compute and write. It needs no Prefect server."""

import dataclasses

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.flows.features import Request, stored_features
from shardmill.flows.pipeline import selection_of
from shardmill.outcome import STAGES, Ledger, RunResult
from shardmill.preflight import needs
from shardmill.recipe import Recipe
from shardmill.samples.schema import TRAIN
from shardmill.store.drafts import draft_of
from shardmill.store.history import History
from shardmill.store.objects import open_store
from shardmill.store.results import Result
from shardmill.store.versions import SAMPLES
from shardmill.tasks import audit as curating
from shardmill.tasks import ingest as ingesting
from shardmill.tasks import list as listing
from shardmill.tasks.support import naming
from shardmill.tasks.support.caching import Run, WouldComputeError
from shardmill.tasks.support.table import Samples, kept

# What a download is taken to weigh until some have been made.
_TYPICAL_PHOTO_BYTES = 100_000
_TAR_BYTES_A_SAMPLE = 2_500


def preview(recipe: Recipe, refresh: tuple[str, ...]) -> RunResult:
    with draft_of(open_store(recipe.store)) as store:
        run, ledger = Run(recipe, store, refresh, dry=True), Ledger()
        listed = ledger.take("list", listing.list_sources.function(run))
        samples = kept(listed.table(SAMPLES))
        result = RunResult(recipe.name, None, None, {}, ledger.stages)
        try:
            result = _follow_the_cache(run, listed, ledger, result)
        except (WouldComputeError, DamagedError) as stop:
            first = str(stop) if isinstance(stop, WouldComputeError) else "neighbors"
            chosen = _about_kept(recipe, samples, len(listed.summary["classes"]))
            for stage in STAGES[STAGES.index(first) :]:
                if stage != "neighbors" or needs.needs_main_features(recipe):
                    ledger.stages[stage].update(
                        computed=chosen if stage in STAGES[-2:] else len(samples), reused=0
                    )
        each = pc.mean(samples["length"]).as_py() or _TYPICAL_PHOTO_BYTES
        size = ledger.stages["write"]["computed"] * len(recipe.outputs) * (each + _TAR_BYTES_A_SAMPLE)
        return dataclasses.replace(result, notes=ledger.notes, bytes_to_write=round(size))


def _follow_the_cache(run: Run, listed: Result, ledger: Ledger, result: RunResult) -> RunResult:
    unread = ledger.take("ingest", ingesting.plan_ingest.function(run, listed)).parts
    new, wants_features = sum(part.size for part in unread), needs.needs_main_features(run.recipe)
    ledger.count("ingest", computed=new)
    # An image that was never read may turn out to be embedded already, so this is the most.
    ledger.count("embed", computed=new if needs.models_of(run.recipe) else 0)
    samples, main = Samples(ingesting.join_ingested.function(run, listed, unread).value), None
    if wants_features:
        main = stored_features(Request(run, samples, run.recipe.embedding.spec, main=True), ledger)
        samples = Samples(samples.ingested, main.vectors)
    if unread:
        raise WouldComputeError("neighbors")
    graphs, classes = main.graphs if main else None, listed.summary["classes"]
    samples = samples.under(ledger.take("audit", curating.audit_samples.function(run, samples, graphs)))
    samples = samples.under(
        ledger.take("select", curating.select_samples.function(run, samples, graphs, classes))
    )
    selection = selection_of(run, samples, listed, main, lambda request: stored_features(request, ledger))
    named = naming.name_version.function(run, selection).value
    history = History(run.store, run.recipe.name)
    for stage in ("write", "publish"):
        ledger.stages[stage]["reused" if named.target.repairs == {} else "computed"] = named.kept
    version = history.open(named.version)
    counts = version.manifest["counts"] if version else {"kept": named.kept}
    return dataclasses.replace(
        result, version=named.version, uri=run.store.uri(named.target.folder), counts=counts
    )


def _about_kept(recipe: Recipe, samples: pa.Table, classes: int) -> int:
    select = recipe.select
    pool = pc.sum(pc.is_in(samples["split"], pa.array(select.apply_to or [TRAIN]))).as_py() or 0
    wanted = select.total or (select.per_class or 0) * classes or round(pool * (select.fraction or 1))
    return int(len(samples) - pool + min(pool, wanted))
