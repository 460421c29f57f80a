"""The main flow: the public tasks, one after the other."""

from typing import Annotated

from pydantic import Field

from shardmill import tasks
from shardmill.flows.decorator import shardmill_flow
from shardmill.flows.states import skip_missed_runs
from shardmill.flows.ui.form import PUBLISH_OR_TRY, AsForm
from shardmill.outcome import RunResult, Stage, Stop
from shardmill.recipe import Recipe
from shardmill.tasks.publish import unpublished
from shardmill.tasks.support.column_check import check_named_columns


@shardmill_flow("shardmill", "{recipe.name}")
def build(
    recipe: Annotated[Recipe, AsForm()],
    refresh: Annotated[
        list[Stage], Field(description="Stages to compute again, whatever the cache holds.")
    ] = [],  # noqa: B006
    accept_loss: Annotated[
        bool, Field(description="Publish although the sources lost much of the latest version.")
    ] = False,
    until: Annotated[
        Stop | None,
        PUBLISH_OR_TRY,
        Field(
            description="Publishing moves the dataset's latest version, which may start training. "
            "A try stops after select, and its summary says what would be kept. "
            "The other tabs stop after their stage, and publish nothing either."
        ),
    ] = None,
) -> RunResult:
    """Turn raw images into a curated, balanced, versioned dataset."""
    skip_missed_runs()
    samples = tasks.list_sources(recipe, refresh=refresh, accept_loss=accept_loss)
    check_named_columns(samples)
    for stage in (
        tasks.ingest,
        tasks.embed,
        tasks.neighbors,
        tasks.audit,
        tasks.apply_steps,
        tasks.select,
        tasks.write,
    ):
        if until not in samples.state.trail:
            samples = stage(samples)
    return unpublished(samples) if until in samples.state.trail else tasks.publish(samples)
