"""A version's final table and its name, and whether the store holds that version already."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill import audit, ingest, select
from shardmill.formats import writer_class
from shardmill.preflight.needs import needs_main_features
from shardmill.samples.features import FeatureSpec
from shardmill.samples.objects import displayed_objects
from shardmill.samples.schema import AVOID, USER_PREFIX, with_columns, with_whole_labels
from shardmill.store.carrying import Donor
from shardmill.store.history import History
from shardmill.store.integrity import verify
from shardmill.store.keys import key_of, table_key
from shardmill.store.publishing import Target
from shardmill.store.results import Result
from shardmill.store.versions import FORMAT_VERSION, OBJECTS, Version
from shardmill.tasks.support.state import Run, RunState, Written
from shardmill.tasks.support.table import VECTORS, fail_without_vector, leave_out, vector_rows
from shardmill.tasks.support.vectors import spec_identity

_ANNOTATIONS = ("label", "labels", "captions", "tokens", "group", "source_id", "source_split")


Carried = list[tuple[FeatureSpec, Result]]


def final_table(state: RunState, carried: Carried) -> tuple[pa.Table, pa.Table]:
    """The sample table as it is published, and its objects in displayed pixels."""
    table = state.table.load()
    if "audit" not in state.trail:
        table = leave_out(table, pc.equal(table["split"], AVOID), "filtered", "Listed in audit.avoid.")
        table = with_columns(table, {"flags": table["flags"].fill_null([])})
    for _, vectors in carried:
        table = fail_without_vector(table, vector_rows(table, vectors.table(VECTORS, ["sha256"])))
    is_kept = pc.equal(table["status"], "kept")
    repeat = pc.if_else(is_kept, table["repeat"].fill_null(1), pa.scalar(0, pa.int32()))
    table = with_whole_labels(with_columns(table, {"repeat": repeat}))
    return table, displayed_objects(state.listing.table(OBJECTS), table)


def name_version(
    state: RunState, carried: Carried, table: pa.Table, objects: pa.Table, layouts: list[str]
) -> Written:
    """`layouts` are the keys of the outputs that append: the same samples may lie in other shards."""
    run = state.run
    theirs = [name for name in table.column_names if name.startswith(USER_PREFIX)]
    own_vectors = state.vectors if run.recipe.embedding.features else None
    # Without these stages the same samples have other scores, and no graph.
    skipped = [name for name in ("neighbors", "audit") if name not in state.trail]
    own_reason = pc.or_(table["decision"].is_valid(), pc.equal(table["status"], "filtered"))
    version = key_of(
        _options_that_matter(run),
        [state.listing.summary[name] for name in ("classes", "categories")],
        table_key(table.select(["id", "sha256", "split", "status", "repeat", *_ANNOTATIONS, *theirs])),
        table_key(objects),
        table_key(table.select(["decision", "cluster"])),
        table_key(table.select(["reason"]).filter(own_reason)),
        [vectors.summary["content"] for _, vectors in carried],
        own_vectors and own_vectors.summary["content"],
        *_pixel_keys(state, table),
        *([state.text_search.summary["content"]] if state.text_search else ()),
        *(skipped if needs_main_features(run.recipe) else ()),
        *layouts,
    )[:16]
    history = History(run.store, run.recipe.name)
    latest, refresh = history.latest(), "write" in run.refresh
    donor = Donor(history, latest) if latest and latest != version and not refresh else None
    target = Target(run.store, history.folder(version), None, donor, refresh)
    if published := history.open(version):
        target = Target(run.store, target.folder, _lost_files(run, published, target.sizes()), None, refresh)
    return Written(version, target, pc.sum(pc.equal(table["status"], "kept")).as_py(), carried)


def _pixel_keys(state: RunState, table: pa.Table) -> list[Any]:
    """Nothing for 8-bit images without masks, so that their versions keep their names."""
    names = ("black_level", "white_level", "mask_sha256", "mask_orientation")
    if not (present := [name for name in names if table[name].null_count < len(table)]):
        return []
    return [table_key(table.select(present)), state.table.base.summary.get("mask_colors")]


def _options_that_matter(run: Run) -> list[Any]:
    recipe = run.recipe
    runs_model = needs_main_features(recipe) and not recipe.embedding.features
    return [
        (FORMAT_VERSION, ingest.VERSION, audit.VERSION, select.VERSION),
        recipe.name,
        spec_identity(recipe.embedding.spec) if runs_model else None,
        recipe.neighbors.identity if needs_main_features(recipe) else None,
        # Defaults are left out, so that a release that adds an option renames no version.
        recipe.audit.model_dump(exclude={"decisions", "avoid"}, exclude_defaults=True),
        recipe.select.model_dump(exclude_defaults=True),
        [
            # A model's weights count through the vectors that it gave.
            (
                output.format,
                writer_class(output.format).version,
                output.model_dump(exclude={"model"}, exclude_defaults=True),
            )
            for output in recipe.outputs
        ],
    ]


def _lost_files(run: Run, published: Version, sizes: dict[str, int]) -> dict[str, str]:
    entries = published.files
    lost = {path for path, entry in entries.items() if sizes.get(path) != entry["bytes"]}
    if {"write", "publish"} & set(run.refresh):
        lost |= verify(published).keys()
    return {path: entries[path]["sha256"] for path in lost}
