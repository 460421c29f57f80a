"""The audit of captions, on the samples that the other checks left. It has a stored result of its own."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import audit as auditing
from shardmill.audit import captions
from shardmill.embed.text.encoding import text_spec
from shardmill.embed.text.references import REFERENCE_CAPTIONS
from shardmill.preflight.needs import picture_spec, text_model
from shardmill.samples.codes import equals, numbers, places
from shardmill.samples.schema import TRAIN
from shardmill.store.keys import key_of, table_key
from shardmill.store.results import Result
from shardmill.store.segments import read_matrix, read_records
from shardmill.tasks.embed import get_vectors
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.support.caching import Contents, reuse_or_compute
from shardmill.tasks.support.state import RunState
from shardmill.tasks.support.table import COLUMNS, VECTORS


def audit_captions(state: RunState, executor: Executor, unaudited: pa.Table, carved: list[str]) -> RunState:
    """`unaudited` is the table before any check, against which the losses of all of them count."""
    run, options = state.run, state.run.recipe.audit
    if options.captions == "ignore":
        executor.ledger.remember([], _offer(unaudited) if options.needs_features else [])
        return state
    table = state.table.load(*captions.INPUT_COLUMNS)
    pictures = texts = None
    if options.scores_captions and _captioned(table):
        spec = picture_spec(run.recipe, text_model(run.recipe))
        is_main = spec == run.recipe.embedding.spec and not run.recipe.embedding.features
        with executor.counting_as("embed"):
            pictures = (state.vectors if is_main else None) or get_vectors(executor, state.table, spec)[0]
            texts, _ = get_vectors(executor, state.table, text_spec(spec))
    splits = [TRAIN, *carved] if options.apply_to is None else options.apply_to
    droppable = (places(table["split"].fill_null(TRAIN), splits) >= 0) & (options.captions == "drop")
    spared = _kept_by_a_reviewer(state)

    def compute(scratch: Path) -> tuple[Contents, dict[str, Any]]:
        evidence = _evidence(pictures, texts) if pictures and texts else None
        found = captions.audit_captions(table, evidence, droppable, spared)
        losses = auditing.count_losses(unaudited, found.samples)
        summary = {"notes": found.notes, "losses": losses, "misfits": found.misfits}
        return {COLUMNS: found.samples.select(captions.CHANGED_COLUMNS)}, summary

    key = key_of(
        auditing.VERSION,
        table_key(table),
        table_key(pa.table({"droppable": droppable, "spared": spared, "before": unaudited["status"]})),
        [each and each.summary["content"] for each in (pictures, texts)],
    )
    result = executor.take(reuse_or_compute(run, "audit", key, 0, compute))
    auditing.check_losses(result.summary["losses"], run.recipe.max_dropped)
    dropped, of = result.summary["misfits"]
    captions.check_misfits(dropped, of, run.recipe.max_dropped)
    return replace(state, table=state.table.under(result), text_search=pictures)


def _captioned(table: pa.Table) -> int:
    has_captions = numbers(pc.list_value_length(table["captions"])) > 0
    return int((has_captions & equals(table["status"], "kept")).sum())


def _offer(table: pa.Table) -> list[str]:
    offer = "--set audit.captions=flag finds those that don't fit their picture, with a larger model."
    return [f"The captions were not checked; {offer}"] if _captioned(table) else []


def _kept_by_a_reviewer(state: RunState) -> np.ndarray:
    """Select brings such a sample back, but could not bring back its captions."""
    if not (uri := state.run.recipe.audit.decisions):
        return np.zeros(len(state.table.load("status")), bool)
    reviewed = auditing.apply_decisions(state.table.so_far(), auditing.read_decisions(uri), []).samples
    return np.asarray(reviewed["decision"].is_valid()) & equals(reviewed["status"], "kept")


def _evidence(pictures: Result, texts: Result) -> captions.CaptionEvidence:
    store, images, known = pictures.store, pictures.table(VECTORS), texts.table(VECTORS)

    def picture_vectors(rows: np.ndarray) -> np.ndarray:
        return read_matrix(store, images["segment"].take(rows), images["vector"].take(rows), np.float32)

    def text_vectors(rows: np.ndarray) -> np.ndarray:
        records = read_records(store, known["segment"].take(rows), known["vector"].take(rows))
        return np.frombuffer(b"".join(records), np.float32).reshape(windows[rows].sum(), -1)

    images, known = images.combine_chunks(), known.combine_chunks()
    windows = numbers(known["windows"]).astype(np.int64)
    return captions.CaptionEvidence(
        hashes=images["sha256"],
        pictures=picture_vectors,
        texts=known["key"],
        windows=windows,
        text_vectors=text_vectors,
        references=places(pa.array(REFERENCE_CAPTIONS), known["key"]),
    )
