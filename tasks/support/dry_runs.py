"""A dry run goes through the same stages, without Prefect, and estimates the work that it can't see."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError
from shardmill.formats.reuse import changed_samples, earlier_layout
from shardmill.outcome import Ledger, RunResult
from shardmill.preflight import needs
from shardmill.recipe.outputs import ImageOutput
from shardmill.samples.schema import TRAIN, from_published
from shardmill.store import files
from shardmill.store.drafts import draft_of
from shardmill.store.history import History
from shardmill.store.objects import Store
from shardmill.store.versions import SAMPLES
from shardmill.tasks.support.state import RunState
from shardmill.tasks.support.table import kept

# What a download is taken to weigh until some have been made.
_TYPICAL_PHOTO_BYTES = 100_000
_TAR_BYTES_A_SAMPLE = 2_500

_draft: ContextVar[Store | None] = ContextVar("draft_store", default=None)


@contextlib.contextmanager
def dry_run(store: Store) -> Iterator[None]:
    with draft_of(store) as draft:
        token = _draft.set(draft)
        try:
            yield
        finally:
            _draft.reset(token)


def draft_store() -> Store | None:
    """The store that a dry run writes to. It reads through to the real one."""
    return _draft.get()


def estimate(stage: str, state: RunState, ledger: Ledger) -> None:
    """Count the most that a stage would compute, where it did not count for itself."""
    recipe, samples = state.run.recipe, kept(state.listing.table(SAMPLES, ["status", "split"]))
    if stage == "embed":
        # An image that was never read may turn out to be embedded already.
        ledger.count(stage, computed=state.unread if needs.models_of(recipe) else 0)
    elif stage == "write":
        ledger.count(stage, computed=about_written(state, _about_kept(state, samples)))
    elif stage == "publish":
        ledger.count(stage, computed=_about_kept(state, samples))
    elif {"neighbors": needs.needs_main_features(recipe), "steps": recipe.steps}.get(stage, True):
        ledger.tally[stage]["computed"] = ledger.tally[stage]["computed"] or len(samples)


def _about_kept(state: RunState, samples: pa.Table) -> int:
    select, classes = state.run.recipe.select, len(state.listing.summary["classes"])
    pool = pc.sum(pc.is_in(samples["split"], pa.array(select.apply_to or [TRAIN]))).as_py() or 0
    wanted = select.total or (select.per_class or 0) * classes or round(pool * (select.fraction or 1))
    return int(len(samples) - pool + min(pool, wanted))


def about_written(state: RunState, count: int) -> int:
    """How many of so many kept samples an output would write, on average. One that appends writes fewer."""
    run, history = state.run, History(state.run.store, state.run.recipe.name)
    counts = dict.fromkeys((output.format for output in run.recipe.outputs), count)
    appending = [each for each in run.recipe.outputs if isinstance(each, ImageOutput) and each.append]
    latest = history.open(history.latest()) if appending and not run.refresh else None
    recipe = files.redact_within(run.recipe.model_dump(mode="json", exclude={"compute", "sources"}))
    if latest and recipe.items() <= latest.manifest["recipe"].items():
        with contextlib.suppress(DamagedError):
            before, now = from_published(latest.table()), state.table.so_far()
            for output in appending:
                if layout := earlier_layout(history, output):
                    # With no change in sight, it may be anywhere.
                    changed = state.unread + changed_samples(layout, before, now)
                    counts[output.format] = min(count, changed or count)
    return math.ceil(sum(counts.values()) / len(counts)) if counts else count


def preview(state: RunState) -> RunResult:
    run, written, stages = state.run, state.written, state.ledger.totals()
    each = pc.mean(kept(state.listing.table(SAMPLES, ["status", "length"]))["length"]).as_py()
    size = stages["write"]["computed"] * ((each or _TYPICAL_PHOTO_BYTES) + _TAR_BYTES_A_SAMPLE)
    version = History(run.store, run.recipe.name).open(written.version) if written else None
    return RunResult(
        name=run.recipe.name,
        version=written.version if written else None,
        uri=run.store.uri(written.target.folder) if written else None,
        counts=version.manifest["counts"] if version else {"kept": written.kept} if written else {},
        stages=stages,
        notes=state.ledger.notes,
        bytes_to_write=round(size * len(run.recipe.outputs)),
    )
