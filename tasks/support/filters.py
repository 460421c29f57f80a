"""`select.where` outside the select stage: before anything is downloaded, and before it is published."""

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.recipe import Recipe
from shardmill.samples import where
from shardmill.samples.codes import equals
from shardmill.samples.schema import AVOID, with_whole_labels
from shardmill.select.conditions import unmet_conditions
from shardmill.tasks.support.state import RunState
from shardmill.tasks.support.table import leave_out, under_public_names

# The audit and select make these final.
_NOT_YET = ("status", "reason")


def filter_by_source_columns(samples: pa.Table, recipe: Recipe) -> pa.Table:
    """So a copy that the user can't use never displaces one that they can."""
    if not recipe.select.where:
        return samples
    undecided = [*_NOT_YET, *(("label", "labels") if recipe.audit.decisions else ())]
    known = under_public_names(with_whole_labels(samples)).drop_columns(undecided)
    own = pc.not_equal(samples["split"], AVOID)
    for condition in where.conditions(recipe.select.where):
        if condition.row_wise and all(where.resolve(name, known.column_names) for name in condition.columns):
            unwanted = pc.and_(own, pa.array(~where.matches(known, condition.text)))
            samples = leave_out(samples, unwanted, "filtered", condition.text)
    return samples


def require_filters(state: RunState) -> None:
    """A flow may leave out select, but not publish what the recipe forbids."""
    recipe = state.run.recipe
    if recipe.audit.decisions:
        state.require("select", "audit.decisions")
    if recipe.select.where and "select" not in state.trail:
        table = state.table.load()
        own = equals(table["status"], "kept") & ~equals(table["split"], AVOID)
        for rows, condition in unmet_conditions(table, own, recipe.select):
            if len(rows):
                state.require("select", f"select.where ({condition})")
