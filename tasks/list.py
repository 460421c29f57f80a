"""The list stage."""

from typing import Any

from shardmill.errors import InputError
from shardmill.sources import list_recipe
from shardmill.store.history import History
from shardmill.store.keys import key_of, table_key
from shardmill.store.objects import Store
from shardmill.store.results import Result
from shardmill.store.versions import OBJECTS, SAMPLES
from shardmill.tasks.support.caching import Run, Step, stage_task, stored


@stage_task("list", "list")
def list_sources(run: Run) -> Step[Result]:
    previous = History(run.store, run.recipe.name).last_listing()
    # Not a dry run's draft: an archive that had to be fetched or unpacked is worth keeping.
    listing = list_recipe(run.recipe, Store(run.store.url), previous_classes=previous.classes)
    _check_shrinkage(previous.sources, listing.counts, run.recipe.max_shrink)
    summary: dict[str, Any] = {
        "classes": listing.classes,
        "categories": listing.categories,
        "sources": listing.counts,
        "objects": len(listing.objects),
    }
    key = key_of(table_key(listing.samples), table_key(listing.objects), summary)
    result, cached = stored(run, f"list/{key}", {SAMPLES: listing.samples, OBJECTS: listing.objects}, summary)
    computed, reused = (0, len(listing.samples)) if cached else (len(listing.samples), 0)
    return Step(result, cached, computed, reused, uses=[result.folder, *listing.uses], notes=listing.notes)


def _check_shrinkage(previous: dict[str, int], counts: dict[str, int], limit: float) -> None:
    for source, before in previous.items():
        if (now := counts.get(source, before)) < before * (1 - limit):
            raise InputError(
                f"The source {source} shrank from {before:,} samples to {now:,}, by more than max_shrink "
                f"({limit:.0%}), so nothing was published; if that is right, run with --set max_shrink=1."
            )
