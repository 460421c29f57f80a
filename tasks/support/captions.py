"""Captions' vectors: computed once for each text, and kept like the images'."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import embed
from shardmill.embed.text.encoding import embed_captions
from shardmill.embed.text.references import REFERENCE_CAPTIONS
from shardmill.embed.text.tokenizer import tokenizer_identity
from shardmill.errors import DamagedError
from shardmill.preflight.needs import picture_spec
from shardmill.samples.codes import places, whole
from shardmill.samples.features import FeatureSpec
from shardmill.store.keys import key_of, table_key
from shardmill.store.objects import Store
from shardmill.store.results import Result
from shardmill.store.segments import SPAN, Segments
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.gpus import gpu_task
from shardmill.tasks.execution.progress import Work
from shardmill.tasks.execution.streams import Stream, run_stream, streams_of
from shardmill.tasks.support.caching import Outcome, WouldComputeError, save_unless_cached
from shardmill.tasks.support.parts import cut_into_parts, folders_of
from shardmill.tasks.support.state import Run
from shardmill.tasks.support.table import VECTORS, StoredTable, kept
from shardmill.tasks.support.vectors import spec_identity, stored_resolution

# The key is the caption. `sha256` is the first image that had it, with which gc and `forget` remove the row.
# `vector` has a row for each of its `windows`, and is null where the model can't read it.
_INDEX = pa.schema([("key", pa.string()), ("sha256", pa.string()), ("vector", SPAN), ("windows", pa.int8())])


def compute_caption_vectors(executor: Executor, table: StoredTable, spec: FeatureSpec) -> Result:
    """Of the kept samples' captions and the reference captions. The pictures' vectors must be stored."""
    run = executor.run
    # Both towers must be of one revision.
    if (pictures := stored_resolution(run.store, picture_spec(run.recipe, spec.model))) is None:
        raise WouldComputeError if run.dry else DamagedError(run.store.url, "lost vectors during the run")
    segments, captions = _segments(run.store, spec, pictures.revision), _distinct_captions(table)
    found = segments.lookup(captions["key"])
    misses = captions if "embed" in run.refresh else captions.filter(found["key"].is_null())
    if len(misses):
        if run.dry:
            raise WouldComputeError
        parts = cut_into_parts(run, misses)
        executor.ledger.remember(folders_of(parts), [])
        with streams_of(executor, parts) as streams:
            arguments = [{"part": stream, "spec": spec, "pictures": pictures} for stream in streams]
            executor.map(embed_caption_part, arguments, 1, Work("embed captions", len(misses)), gpu=True)
        found = segments.lookup(captions["key"])
    if found["key"].null_count:
        raise DamagedError(run.store.url, "lost the vectors of captions during the run")
    found = found.drop_columns("sha256")
    values = pa.table({"key": found["key"], "crc": pc.struct_field(found["vector"], "crc")})
    summary = {"content": key_of(segments.folder, table_key(values))}
    stored = save_unless_cached(
        run, f"vectors/{key_of(table_key(found), summary)}", {VECTORS: found}, summary
    )
    return executor.take(replace(stored, uses=[*stored.uses, *pc.unique(found["segment"]).to_pylist()]))


def _segments(store: Store, spec: FeatureSpec, revision: str) -> Segments:
    space = key_of(spec_identity(spec), revision, tokenizer_identity(spec.model, revision))
    return Segments(store, f"cache/captions/{space}", _INDEX)


def _distinct_captions(table: StoredTable) -> pa.Table:
    samples = kept(table.load("status", "sha256", "captions"))
    lists = whole(samples["captions"])
    given = pa.table({"key": lists.flatten(), "sha256": samples["sha256"].take(lists.value_parent_indices())})
    references = pa.table(
        {"key": REFERENCE_CAPTIONS, "sha256": pa.nulls(len(REFERENCE_CAPTIONS), pa.string())}
    )
    both = pa.concat_tables([references, given.filter(given["key"].is_valid())])
    return both.filter(places(both["key"], whole(both["key"])) == np.arange(len(both)))


@gpu_task("embed captions: {part}")
def embed_caption_part(run: Run, part: Stream, spec: FeatureSpec, pictures: embed.Resolved) -> Outcome[None]:
    start, device = time.perf_counter(), run.recipe.embedding.device
    embedder = embed.load(spec, embed.resolve(spec, device, replace(pictures, precision="auto")), device)
    setup_seconds = time.perf_counter() - start
    segments = _segments(run.store, spec, pictures.revision)

    def save(captions: pa.Table, vectors: list[np.ndarray]) -> None:
        with segments.append() as writer:
            spans = pa.array([writer.add(rows.tobytes()) if len(rows) else None for rows in vectors], SPAN)
            writer.commit(
                captions.append_column("vector", spans).append_column("windows", [[*map(len, vectors)]])
            )

    run_stream(run.store, part, lambda rows: rows["key"].to_pylist(), partial(embed_captions, embedder), save)
    return Outcome(None, setup_seconds=setup_seconds, notes=list(embedder.notes))
