"""What can be known to be wrong before any heavy work."""

import os
from collections.abc import Iterable
from pathlib import Path

from shardmill import embed
from shardmill.embed.text.tokenizer import check_text_model
from shardmill.errors import InputError
from shardmill.extras import require_extra
from shardmill.outcome import STAGES
from shardmill.preflight.needs import models_of, text_model
from shardmill.recipe import Recipe
from shardmill.steps.loading import load_step
from shardmill.store import files
from shardmill.store.objects import open_store
from shardmill.store.probe import check_writable


def checked_stages(names: str | Iterable[str]) -> tuple[str, ...]:
    for name in (names := (names,) if isinstance(names, str) else tuple(names)):
        if name not in STAGES:
            raise InputError(f"--refresh {name} names no stage; the stages are {', '.join(STAGES)}.")
    return names


def check_before_work(recipe: Recipe, *, writes: bool = True) -> None:
    _check_extras(recipe)
    for source in recipe.sources:
        if source.kind == "folder" and files.is_local(source.uri):
            _check_folder(files.local_path(source.uri))
    if recipe.audit.decisions:
        from shardmill.audit import read_decisions

        read_decisions(recipe.audit.decisions)
    for step in recipe.steps:
        load_step(step)
    compute = recipe.compute
    if not (compute.ray or compute.gpu_deployment):
        embed.check_device(recipe.embedding.device)
    for model in sorted(models_of(recipe)):
        embed.check_model(model)
    if recipe.audit.scores_captions:
        check_text_model(text_model(recipe))
    if writes:
        check_writable(open_store(recipe.store))


def _check_extras(recipe: Recipe) -> None:
    if any(source.kind == "coco" for source in (*recipe.sources, *recipe.audit.avoid)):
        require_extra("coco", "A coco source")
    for output in recipe.outputs:
        if output.format == "lmdb":
            require_extra("lmdb", "The lmdb output")
        elif output.format == "captioning" and output.features == "lmdb":
            require_extra("lmdb", "The captioning output's `features: lmdb`")
    if recipe.compute.ray:
        require_extra("ray", "compute.ray")


def _check_folder(path: str) -> None:
    # A path may also lead into an archive, so only one with no file on its way is surely missing.
    if not os.path.exists(path) and not any(parent.is_file() for parent in Path(path).parents):
        raise InputError(f"{path} does not exist; check the path.")
    if os.path.isdir(path) and not any(names for _, _, names in os.walk(path, followlinks=True)):
        raise InputError(f"{path} is empty; put images in it, in one sub-folder a class.")
