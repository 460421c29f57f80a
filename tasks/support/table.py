"""The sample table as a task sees it: what ingest stored, with the columns of later stages laid over it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.schema import AVOID, with_columns
from shardmill.store.results import Result
from shardmill.store.versions import SAMPLES

COLUMNS = "columns.parquet"
VECTORS = "vectors.parquet"
FAILURE_COLUMNS = ("source", "split", "status", "reason")


@dataclass(frozen=True)
class Samples:
    """A reference to the table. With `vectors`, the `image` column counts their rows."""

    ingested: Result
    vectors: Result | None = None
    layers: tuple[Result, ...] = ()

    def under(self, layer: Result) -> "Samples":
        return Samples(self.ingested, self.vectors, (*self.layers, layer.only(COLUMNS)))

    def load(self, *names: str) -> pa.Table:
        """These columns, or all of them."""
        wanted = list(dict.fromkeys([*names, "sha256", "status", "reason"])) if names else None
        table = self.ingested.table(SAMPLES, wanted)
        if self.vectors:
            image = vector_rows(table, self.vectors.table(VECTORS, ["sha256"]))
            table = with_columns(fail_without_vector(table, image), {"image": image})
        for layer in self.layers:
            columns = layer.table(COLUMNS, wanted)
            table = with_columns(table, dict(zip(columns.column_names, columns.columns, strict=True)))
        return table.select(names) if names else table


def vector_rows(samples: pa.Table, vectors: pa.Table) -> pa.ChunkedArray:
    return pc.index_in(samples["sha256"], value_set=vectors["sha256"])


def fail_without_vector(samples: pa.Table, rows: pa.ChunkedArray) -> pa.Table:
    lacking = pc.and_(pc.equal(samples["status"], "kept"), pc.is_null(rows))
    reason = "has no vector, or one that is zero or not finite"
    changes = {"status": "failed", "reason": reason}
    return with_columns(
        samples, {name: pc.if_else(lacking, new, samples[name]) for name, new in changes.items()}
    )


def kept(samples: pa.Table) -> pa.Table:
    return samples.filter(pc.equal(samples["status"], "kept"))


def first_rows(samples: pa.Table) -> np.ndarray:
    """The first row of each distinct image, in the order of their numbers."""
    numbers, rows = np.unique(samples["image"].fill_null(-1).to_numpy(), return_index=True)
    return rows[numbers >= 0]


def distinct_images(samples: Samples, *columns: str) -> pa.Table:
    """These columns of the first kept sample of each image."""
    table = kept(samples.load("status", "image", *columns))
    return table.select(columns).take(first_rows(table))


def check_failures(samples: pa.Table, limit: float) -> None:
    samples = samples.select(FAILURE_COLUMNS).filter(pc.not_equal(samples["split"], AVOID))
    failed = samples.filter(pc.equal(samples["status"], "failed"))
    if len(failed) > limit * len(samples) or 0 < len(failed) == len(samples):
        reasons = pc.value_counts(failed["reason"])
        commonest = reasons.field("values")[int(np.argmax(reasons.field("counts")))]
        example = failed["source"][max(pc.index(failed["reason"], commonest).as_py(), 0)]
        raise InputError(
            f"{len(failed):,} of {len(samples):,} images failed, such as {example} ({commonest}), so nothing "
            f"was published; mend the source, or raise max_failed (now {limit:g})."
        )
