"""The embed stage: find the misses, embed them in parts, and index all the vectors in table order."""

import dataclasses
import hashlib
import time
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import embed
from shardmill.recipe.stages import OwnFeatures
from shardmill.samples.features import FeatureSpec
from shardmill.samples.pixels import IMAGE_COLUMNS, read_images
from shardmill.store.keys import key_of, table_key
from shardmill.store.results import Result
from shardmill.tasks.execution.meters import meter
from shardmill.tasks.support import vectors
from shardmill.tasks.support.caching import Run, Step, stage_task
from shardmill.tasks.support.parts import Part, folders_of, store_parts
from shardmill.tasks.support.table import Samples, distinct_images, first_rows

# Small jobs get small parts, so that a run that is stopped loses little.
_SMALLEST_PART = 128
_PART_BYTES = 256 << 20


@dataclass(frozen=True)
class EmbedPlan:
    """`resolved` is None only in a dry run that would have had to load the model to learn it."""

    resolved: embed.Resolved | None
    parts: list[Part]


@stage_task("embed", "embed: find new images")
def plan_embedding(run: Run, samples: Samples, spec: FeatureSpec) -> Step[EmbedPlan]:
    images = misses = distinct_images(samples, *IMAGE_COLUMNS)
    resolved = None if "embed" in run.refresh else vectors.stored_resolution(run.store, spec)
    if resolved:
        misses = _misses(run, images, spec, resolved)
    start, notes, device = time.perf_counter(), [], run.recipe.embedding.device
    if len(misses) and not run.dry and not (resolved and embed.can_run(resolved, device)):
        earlier, resolved = resolved, embed.resolve(spec, device)
        vectors.save_resolution(run.store, spec, resolved)
        if earlier:
            notes.append(
                f"This machine has no {earlier.precision}, so all vectors are in {resolved.precision}."
            )
        misses = images if "embed" in run.refresh else _misses(run, images, spec, resolved)
    setup_seconds = time.perf_counter() - start
    size = min(run.recipe.compute.part_size, max(_SMALLEST_PART, len(misses) // 16))
    size = max(1, min(size, _PART_BYTES // (4 * resolved.dim))) if resolved else size
    parts = store_parts(run, [misses.slice(start, size) for start in range(0, len(misses), size)])
    uses = [vectors.resolution_folder(spec), *folders_of(parts)]
    return Step(
        EmbedPlan(resolved, parts), not parts, 0, len(images) - len(misses), setup_seconds, uses, notes
    )


def _misses(run: Run, images: pa.Table, spec: FeatureSpec, resolved: embed.Resolved) -> pa.Table:
    found = vectors.model_segments(run.store, spec, resolved).lookup(images["sha256"])
    return images.filter(pc.is_null(found["key"]))


@stage_task("embed", "embed: {part}")
def embed_part(run: Run, part: Part, spec: FeatureSpec, resolved: embed.Resolved) -> Step[None]:
    start = time.perf_counter()
    embedder = embed.load(spec, resolved, run.recipe.embedding.device)
    setup_seconds = time.perf_counter() - start
    images = part.table()
    matrix = embedder.embed(read_images(images), meter().counter(str(part)))
    vectors.append_vectors(vectors.model_segments(run.store, spec, resolved), images["sha256"], matrix)
    return Step(None, computed=part.size, setup_seconds=setup_seconds)


@stage_task("embed", "embed: join")
def join_vectors(run: Run, samples: Samples, spec: FeatureSpec, resolved: embed.Resolved) -> Step[Result]:
    hashes = distinct_images(samples, "sha256")["sha256"]
    attributes: dict[str, object] = {
        "spec": dataclasses.asdict(spec),
        "resolved": dataclasses.asdict(resolved),
    }
    result, cached, uses = vectors.index_vectors(
        run, vectors.model_segments(run.store, spec, resolved), hashes, attributes
    )
    return Step(result, cached, uses=[result.folder, *uses])


@stage_task("embed", "embed: match your own vectors")
def match_own_vectors(run: Run, samples: Samples, own: OwnFeatures) -> Step[Result]:
    from shardmill.embed.own import own_vectors

    table = samples.load()
    matrix, rows = own_vectors(table, uri=own.uri, column=own.column, keys=own.key)
    has_vector = np.flatnonzero((rows >= 0) & pc.equal(table["status"], "kept").to_numpy())
    chosen = has_vector[first_rows(table.select(["image"]).take(has_vector))]
    hashes, rows = table["sha256"].take(chosen), rows[chosen]
    step = max(1, _PART_BYTES // (4 * matrix.shape[1]))
    blocks = [slice(start, start + step) for start in range(0, len(rows), step)]
    digests = [
        hashlib.sha256(np.ascontiguousarray(matrix[rows[block]], np.float32).data).hexdigest()
        for block in blocks
    ]
    segments = vectors.segments_of(run.store, key_of(table_key(pa.table({"sha256": hashes})), digests))
    new = "embed" in run.refresh or segments.lookup(hashes)["key"].null_count > 0
    for block in blocks if new else ():
        vectors.append_vectors(segments, hashes[block], matrix[rows[block]])
    result, _, uses = vectors.index_vectors(run, segments, hashes, {})
    return Step(result, not new, reused=len(rows), uses=[result.folder, *uses])
