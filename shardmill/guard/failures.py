"""Limits on how much of a run may fail or be left out."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.guard.sources import SOURCE_COLUMNS, source_rows
from shardmill.recipe import Recipe
from shardmill.samples.codes import equals
from shardmill.samples.schema import AVOID

FAILURE_COLUMNS = ("source", "sha256", "status", "reason", *SOURCE_COLUMNS)


def check_failures(samples: pa.Table, counts: Mapping[str, int], recipe: Recipe) -> None:
    """`max_failed` holds for each source, among the samples that were tried."""
    failed = equals(samples["status"], "failed")
    if not failed.any():
        return
    tried = failed | samples["sha256"].is_valid().to_numpy()
    for source in source_rows(samples, counts, recipe.model_dump(mode="json")):
        count, of = int(failed[source.rows].sum()), int(tried[source.rows].sum())
        if count > recipe.max_failed * of:
            rows = samples.select(["source", "reason"])[source.rows].filter(failed[source.rows])
            raise InputError(
                f"{source}: {count:,} of {of:,} images failed, such as {commonest_failure(rows)}, so nothing "
                f"was published; fix the source, or raise max_failed (now {recipe.max_failed:g})."
            )


def commonest_failure(failed: pa.Table) -> str:
    reason = _commonest(failed["reason"])
    return f"{failed['source'][max(pc.index(failed['reason'], reason).as_py(), 0)]} ({reason})"


def check_something_is_left(samples: pa.Table) -> None:
    own = ~equals(samples["split"], AVOID)
    if not (own & equals(samples["status"], "kept")).any():
        reason = _commonest(samples["reason"].filter(own))
        raise InputError(
            f"No sample is left to write, most often for this reason: {reason.rstrip('.')}; "
            "loosen the recipe's audit, select or filters, or fix the sources."
        )


def _commonest(texts: pa.ChunkedArray) -> str:
    counted = pc.value_counts(texts)
    return str(counted.field("values")[int(np.argmax(counted.field("counts")))])
