"""The steps stage: each of the recipe's steps in order, on the samples that it has no result for."""

import json
import os
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.audit.decisions import apply_decisions, read_decisions
from shardmill.embed import Resolved
from shardmill.embed.models.towers import reads_text
from shardmill.embed.text.tokenizer import tokenizer_identity
from shardmill.errors import DamagedError, InputError
from shardmill.guard import FAILURE_COLUMNS, check_failures
from shardmill.preflight.needs import picture_spec, text_model
from shardmill.recipe.steps import Step
from shardmill.samples.codes import equals, sentence
from shardmill.samples.pixels import IMAGE_COLUMNS
from shardmill.samples.schema import AVOID, USER_PREFIX, with_columns
from shardmill.steps.batch import ROW_COLUMNS, FeaturesNeededError, StepModel, VectorsNeededError
from shardmill.steps.cache import MODELS_KEY, StepCache, models_read, reads_features
from shardmill.steps.loading import keep_key, load_step
from shardmill.steps.running import run_step
from shardmill.store.keys import key_of
from shardmill.store.results import Result
from shardmill.tasks.embed import get_vectors
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.meters import meter
from shardmill.tasks.execution.progress import Work
from shardmill.tasks.execution.retries import part_task
from shardmill.tasks.support.caching import Outcome, save_layer
from shardmill.tasks.support.parts import Part, cut_into_parts, folders_of
from shardmill.tasks.support.public import advance, stage_task
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.support.stages import stage
from shardmill.tasks.support.state import Run, RunState
from shardmill.tasks.support.table import VECTORS, StoredTable, fail_without_vector, overrule, vector_rows


@stage_task("steps")
def apply_steps(samples: Samples) -> Samples:
    """Add the columns of the recipe's `steps`, for the samples that are still kept."""
    return Samples(advance("steps", samples))


@stage("steps")
def _steps(state: RunState, executor: Executor) -> RunState:
    recipe, table = state.run.recipe, state.table
    if not recipe.steps or "steps" in state.trail:
        return state
    state.require("ingest", "tasks.apply_steps")
    for step in recipe.steps:
        try:
            table = add_step_columns(executor, table, step, state.vectors)
        except FeaturesNeededError:
            with executor.counting_as("embed"):
                vectors, _ = get_vectors(executor, table, recipe.embedding.spec)
            table = add_step_columns(executor, table, step, vectors)
        check_failures(table.load(*FAILURE_COLUMNS), state.listing.summary["sources"], recipe)
    return replace(state, table=table)


def add_step_columns(
    executor: Executor, stored: StoredTable, step: Step, vectors: Result | None
) -> StoredTable:
    """Raises FeaturesNeededError if the step reads vectors and there are none."""
    run, loaded = executor.run, load_step(step)
    cache = StepCache(run.store, step.use, loaded.key)
    indexes = {} if "steps" in run.refresh else cache.indexes()
    if reads_features(indexes) and not vectors:
        raise FeaturesNeededError
    table, live, plain = _inputs(run, stored, vectors)
    # A model's folder may have moved since. The step then asks again, and finds the same vectors.
    names = {name for name in models_read(indexes) if not os.path.isabs(name) or os.path.exists(name)}
    failures: dict[str, str] = {}
    while True:  # once more for each model that the step turns out to need
        samples, models = _with_models(executor, stored, live, plain, names)
        found = cache.lookup(indexes, samples)
        misses = samples.filter(~found.hit)
        try:
            if len(misses):
                executor.ledger.count("steps", computed=len(misses) if run.dry else 0)
                failures = _run_parts(executor, step, cache.key, misses, models)
                found = cache.lookup(cache.indexes(), samples)
            break
        except VectorsNeededError as needed:
            names.add(needed.model)
        finally:
            keep_key(step, loaded)
    executor.take(Outcome(None, cached=True, reused=len(samples) - len(misses)))
    failed = pa.array(list(failures), pa.string())
    if not (found.hit | np.asarray(pc.is_in(samples["id"], failed))).all():
        raise DamagedError(run.store.url, f"lost results of the step {step.use} during the run")
    if taken := [name for name in found.columns if name in table.column_names]:
        raise InputError(
            f"The step {step.use} gives the column {taken[0].removeprefix(USER_PREFIX)}, which the table has "
            "already; rename one of them."
        )
    executor.ledger.remember(found.uses, [])
    reasons = pa.array(list(failures.values()), pa.string()).take(pc.index_in(table["id"], failed))
    verdicts = overrule(table.select(["status", "reason"]), reasons.is_valid(), "failed", reasons)
    rows = pa.array(np.cumsum(live) - 1, mask=~live)
    columns = with_columns(verdicts, {name: values.take(rows) for name, values in found.columns.items()})
    return stored.under(executor.take(save_layer(run, columns)))


def _inputs(run: Run, stored: StoredTable, vectors: Result | None) -> tuple[pa.Table, np.ndarray, pa.Table]:
    """The table, which of its rows a step gets, and what it needs of them."""
    table = stored.so_far()
    own = [name for name in table.column_names if name.startswith(USER_PREFIX)]
    samples = table.select(list(dict.fromkeys([*ROW_COLUMNS, *IMAGE_COLUMNS, *own])))
    if vectors:
        index = vectors.table(VECTORS)
        table = fail_without_vector(table, rows := vector_rows(table, index))
        samples = with_columns(samples, {name: index[name].take(rows) for name in ("segment", "vector")})
    live = equals(table["status"], "kept") & ~equals(table["split"], AVOID)
    if uri := run.recipe.audit.decisions:  # select will bring back what a reviewer keeps
        live |= equals(apply_decisions(table, read_decisions(uri), []).samples["status"], "kept")
        live &= ~equals(table["split"], AVOID) & np.asarray(
            samples["vector" if vectors else "sha256"].is_valid()
        )
    return table, live, samples.filter(live)


def _with_models(
    executor: Executor, stored: StoredTable, live: np.ndarray, samples: pa.Table, names: set[str]
) -> tuple[pa.Table, dict[str, StepModel]]:
    """The samples with these models' vectors. They are fetched for stored results too, so gc keeps them."""
    if not (names and len(samples)):
        return samples, {}
    recipe, models, keys = executor.run.recipe, {}, []
    # A step may run on a worker without the recipe's GPU.
    device = "cpu" if recipe.embedding.device == "cpu" else "auto"
    status = pa.table({"status": pc.if_else(live, "kept", "filtered")})
    wanted = stored.under(executor.take(save_layer(executor.run, status)))
    for name in sorted(names):
        spec = picture_spec(recipe, name or text_model(recipe))
        with executor.counting_as("embed"):
            vectors, _ = get_vectors(executor, wanted, spec)
        resolved = Resolved(**json.loads(vectors.summary["attributes"]["resolved"]))
        models[name], index = StepModel(spec, resolved, device), vectors.table(VECTORS)
        index = index.take(vector_rows(samples, index))
        samples = with_columns(samples, {f"{each}.{name}": index[each] for each in ("segment", "vector")})
        tokenizer = tokenizer_identity(spec.model, resolved.revision) if reads_text(spec.model) else None
        keys += [key_of(resolved.revision, tokenizer), pc.struct_field(index["vector"], "crc").fill_null(0)]
    return with_columns(samples, {MODELS_KEY: sentence(*keys)}), models


def _run_parts(
    executor: Executor, step: Step, key: str, misses: pa.Table, models: dict[str, StepModel]
) -> dict[str, str]:
    parts = cut_into_parts(executor.run, misses)
    executor.ledger.remember(folders_of(parts), [])
    arguments = [{"step": step, "key": key, "part": part, "models": models} for part in parts]
    # The user's code need not be safe for threads.
    at_once = executor.run.recipe.compute.workers or 1
    answers = executor.map(step_part, arguments, at_once, Work(f"step {step.use}", len(misses)))
    if None in answers:
        raise FeaturesNeededError
    for answer in answers:
        if isinstance(answer, str):
            raise VectorsNeededError(answer)
    return {name: reason for failures in answers for name, reason in failures.items()}


@part_task("step {step.use}: {part}")
def step_part(
    run: Run, step: Step, key: str, part: Part, models: dict[str, StepModel]
) -> Outcome[dict[str, str] | str | None]:
    """The failures by id. Or the model whose vectors the step needs first: None is the recipe's."""
    if (loaded := load_step(step)).key != key and not loaded.in_notebook:
        raise InputError(
            f"The step {step.use} changed during the run, or a worker has other code for it; run again."
        )
    try:
        progress = meter().counter(str(part))
        failures = run_step(replace(loaded, key=key), part.table(), run.store, models, progress)
        return Outcome(failures, computed=part.size)
    except FeaturesNeededError:
        return Outcome(None)
    except VectorsNeededError as needed:
        return Outcome(needed.model)
