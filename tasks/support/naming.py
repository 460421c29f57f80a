"""A version's name, and whether the store holds that version already."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill import audit, ingest, select
from shardmill.errors import InputError
from shardmill.formats import writer_class
from shardmill.preflight.needs import needs_main_features
from shardmill.samples.features import FeatureSpec
from shardmill.samples.objects import displayed_objects
from shardmill.samples.schema import USER_PREFIX, with_columns, with_whole_labels
from shardmill.store.history import History
from shardmill.store.integrity import verify
from shardmill.store.keys import key_of, table_key
from shardmill.store.publishing import Target
from shardmill.store.results import Result
from shardmill.store.versions import FORMAT_VERSION, OBJECTS, Version
from shardmill.tasks.support.caching import Run, Step, stage_task
from shardmill.tasks.support.table import VECTORS, Samples, check_failures, fail_without_vector, vector_rows
from shardmill.tasks.support.vectors import spec_identity

_ANNOTATIONS = ("label", "labels", "captions", "tokens", "group", "source_id", "source_split")


@dataclass(frozen=True)
class Selection:
    """All that a version is written from. `carried` has the vectors of each spec that an output declared."""

    samples: Samples
    listing: Result
    carried: list[tuple[FeatureSpec, Result]]

    def load(self) -> tuple[pa.Table, pa.Table]:
        """The final sample table, and its objects in displayed pixels."""
        table = self.samples.load()
        for _, vectors in self.carried:
            table = fail_without_vector(table, vector_rows(table, vectors.table(VECTORS, ["sha256"])))
        repeat = pc.if_else(pc.equal(table["status"], "kept"), table["repeat"], pa.scalar(0, pa.int32()))
        table = with_whole_labels(with_columns(table, {"repeat": repeat}))
        return table, displayed_objects(self.listing.table(OBJECTS), table)


@dataclass(frozen=True)
class Named:
    version: str
    target: Target
    kept: int


@stage_task("write", "write: name the version")
def name_version(run: Run, selection: Selection) -> Step[Named]:
    table, objects = selection.load()
    check_failures(table, run.recipe.max_failed)
    if not (kept := pc.sum(pc.equal(table["status"], "kept")).as_py()):
        raise InputError("No sample is left to write; loosen the recipe's audit, select or filters.")
    theirs = [name for name in table.column_names if name.startswith(USER_PREFIX)]
    own_vectors = selection.samples.vectors if run.recipe.embedding.features else None
    version = key_of(
        _options_that_matter(run),
        [selection.listing.summary[name] for name in ("classes", "categories")],
        table_key(table.select(["id", "sha256", "split", "status", "repeat", *_ANNOTATIONS, *theirs])),
        table_key(objects),
        [vectors.summary["content"] for _, vectors in selection.carried],
        own_vectors and own_vectors.summary["content"],
    )[:16]
    history = History(run.store, run.recipe.name)
    target = Target(run.store, history.folder(version), None)
    if published := history.open(version):
        target = Target(run.store, target.folder, _lost_files(run, published, target.sizes()))
    return Step(Named(version, target, kept), cached=target.repairs == {})


def _options_that_matter(run: Run) -> list[Any]:
    recipe = run.recipe
    runs_model = needs_main_features(recipe) and not recipe.embedding.features
    return [
        (FORMAT_VERSION, ingest.VERSION, audit.VERSION, select.VERSION),
        recipe.name,
        spec_identity(recipe.embedding.spec) if runs_model else None,
        recipe.neighbors.model_dump() if needs_main_features(recipe) else None,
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
