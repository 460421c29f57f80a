"""Work that a run is sure to need, begun before its server is up."""

import contextlib

from shardmill.embed.ahead import preparing
from shardmill.preflight.needs import needs_main_features
from shardmill.recipe import Recipe
from shardmill.store.history import History
from shardmill.store.objects import open_store


def warming_up(recipe: Recipe, until: str | None) -> contextlib.AbstractContextManager[None]:
    """Only for a dataset's first version: a later run, in a fresh container, may have nothing to embed."""
    embedding, compute = recipe.embedding, recipe.compute
    embeds = needs_main_features(recipe) and embedding.features is None and until not in ("list", "ingest")
    here = not (compute.ray or compute.gpu_deployment)
    if embeds and here and History(open_store(recipe.store), recipe.name).latest() is None:
        return preparing(embedding.spec, embedding.device)
    return contextlib.nullcontext()
