"""The publishing guard, applied to a run."""

import pyarrow as pa

from shardmill import guard
from shardmill.errors import InputError
from shardmill.store import files
from shardmill.store.history import History
from shardmill.tasks.support.state import RunState


def check_losses(
    state: RunState, samples: pa.Table, objects: pa.Table | None = None, version: str | None = None
) -> list[str]:
    """Stop if too much of the latest version is gone, or say what was accepted.

    Without `objects` only the images are compared, since later stages may still change annotations.
    """
    run = state.run
    history = History(run.store, run.recipe.name)
    if (latest := history.latest()) == version:
        return []
    recipe = files.redact_within(run.recipe.model_dump(mode="json"))
    now = guard.Snapshot(recipe, state.listing.summary["sources"], samples, objects)
    if before := guard.snapshot_of(history.open(latest)):
        losses = guard.losses(before, now)
    else:
        losses = guard.losses_by_count(history.last_listing().sources, now)
    if losses and not run.accept_loss:
        raise InputError(
            f"Nothing was published, because too much of {run.recipe.name}'s latest version is gone. "
            f"{' '.join(losses)} Restore the data or, to publish it as it is, run once with --accept-loss."
        )
    return [f"Accepted as lost: {loss}" for loss in losses]
