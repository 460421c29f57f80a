"""From a model's name to its files, without importing torch."""

import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardmill.embed.models import hub
from shardmill.errors import InputError

CONFIG = "config.json"
PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"
USUAL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
IMAGE_MODEL_KEYS = {"num_channels", "vision_config", "image_size", "patch_size"}

# Ends the identity and revision of a model whose vectors the first release got wrong, so that none is reused.
_CORRECTED = "+2"
# Their identity needs no look at the hub.
_NEVER_WRONG = ("timm/", "facebook/dinov2-")

Finder = Callable[[str], Path | None]


@dataclass(frozen=True)
class ModelFiles:
    name: str
    revision: str
    config: dict[str, Any]  # timm's has `architecture`, transformers' has `model_type`; a bare file has none
    preprocessor: dict[str, Any]
    weights: tuple[Path, ...]


def has_projection(config: dict[str, Any]) -> bool:
    names = config.get("architectures")
    return isinstance(names, list) and bool(names) and str(names[0]).endswith("VisionModelWithProjection")


def stated_normalisation(preprocessor: dict[str, Any]) -> tuple[Any, Any] | None:
    """The mean and deviation, where a preprocessor does nothing else to the pixels' values."""
    factor = preprocessor.get("rescale_factor", 1 / 255)
    usual = (
        preprocessor.get("do_rescale", True) and isinstance(factor, float) and abs(255 * factor - 1) < 1e-6
    )
    if not usual or preprocessor.get("rescale_offset") or preprocessor.get("include_top"):
        return None
    if not preprocessor.get("do_normalize", True):
        return [0.0], [1.0]
    mean, std = preprocessor.get("image_mean"), preprocessor.get("image_std")
    return (mean, std) if mean is not None and std is not None else None


def check_model(model: str) -> None:
    """Raise InputError unless `model` names an image model that can be had. Downloads no weights."""
    if _is_local(model):
        _local_files(model)
    else:
        _hub_description(model, None)


def model_identity(model: str) -> str:
    """A hub model's name, or the hash of a local model's content."""
    if _is_local(model):
        return _local_files(model).revision
    if model.startswith(_NEVER_WRONG):
        return model
    return model + _CORRECTED * current_revision(model).endswith(_CORRECTED)


def current_revision(model: str) -> str:
    return _local_files(model).revision if _is_local(model) else _hub_description(model, None)[0]


def description(model: str) -> dict[str, Any]:
    """The model's config. A bare checkpoint has none."""
    return _local_files(model).config if _is_local(model) else _hub_description(model, None)[1]


def other_file(model: str, revision: str, name: str) -> Path | None:
    """A file beside the weights, downloaded if need be."""
    if not _is_local(model):
        return hub.fetch(model, name, revision.removesuffix(_CORRECTED))
    path = _local_files(model).weights[0].with_name(name)
    return path if path.is_file() else None


def locate(model: str, revision: str) -> ModelFiles:
    """The files of exactly that revision, downloaded if need be."""
    if _is_local(model):
        files = _local_files(model)
        if files.revision != revision:
            raise InputError(f"Model '{model}' changed while it was in use: run again.")
        return files
    commit = revision.removesuffix(_CORRECTED)
    _, config, preprocessor = _hub_description(model, commit)
    cached_first = sorted(USUAL_WEIGHTS, key=lambda name: not hub.is_cached(model, name, commit))
    weights = _weights(model, cached_first, lambda name: hub.fetch(model, name, commit))
    return ModelFiles(model, revision, config, preprocessor, weights)


def _is_local(model: str) -> bool:
    if model and Path(model).expanduser().exists():
        return True
    if model.startswith((".", "/", "~")) or model.endswith(WEIGHT_SUFFIXES) or model.count("/") > 1:
        raise InputError(
            f"Model '{model}' does not exist: name a local weights file or folder, or a hub model."
        )
    return False


def _hub_description(model: str, revision: str | None) -> tuple[str, dict[str, Any], dict[str, Any]]:
    path = hub.fetch(model, CONFIG, revision)
    if path is None:
        raise InputError(f"Model '{model}' has no {CONFIG}: name a timm or transformers image model.")
    commit = path.parent.name

    def find(name: str) -> Path | None:
        # A model that is in the cache must not need the network for a file that it may not have.
        return None if name == PROCESSOR and find(PREPROCESSOR) else hub.fetch(model, name, commit)

    config, preprocessor, mark = _description(model, find)
    return commit + mark, config, preprocessor


def _local_files(model: str) -> ModelFiles:
    path = Path(model).expanduser()
    folder = path if path.is_dir() else path.parent

    def find(name: str) -> Path | None:
        return folder / name if (folder / name).is_file() else None

    # A config.json beside a checkpoint is often a training run's, and says nothing of the architecture.
    described = {"architecture", "model_type"} & read_json(find(CONFIG)).keys()
    config, preprocessor, mark = _description(model, find) if described else ({}, {}, "")
    if path.is_dir():
        present = sorted(file.name for file in folder.iterdir() if file.name.endswith(WEIGHT_SUFFIXES))
        weights = _weights(model, [*USUAL_WEIGHTS, *(present if len(present) == 1 else [])], find)
    else:
        weights = (path,)
    try:
        hashes = [
            _file_hash(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in weights
        ]
    except OSError as error:
        raise InputError(f"Model '{model}' can't be read: {error.strerror}.") from error
    content = json.dumps([config, preprocessor, hashes], sort_keys=True) + mark
    return ModelFiles(model, hashlib.sha256(content.encode()).hexdigest(), config, preprocessor, weights)


def _description(model: str, find: Finder) -> tuple[dict[str, Any], dict[str, Any], str]:
    """The config, the image processor's, and what ends the revision."""
    config = read_json(find(CONFIG))
    if "architecture" in config:
        return config, {}, ""
    if "model_type" not in config or not IMAGE_MODEL_KEYS & config.keys():
        raise InputError(
            f"Model '{model}' is not a timm or transformers image model: try facebook/dinov2-small."
        )
    # transformers 5 saves a processor's parts in one file, and reads that first.
    nested = read_json(find(PROCESSOR)).get("image_processor")
    preprocessor = nested if isinstance(nested, dict) else read_json(find(PREPROCESSOR))
    corrected = nested or has_projection(config) or (preprocessor and not stated_normalisation(preprocessor))
    return config, preprocessor, _CORRECTED if corrected else ""


def _weights(model: str, names: list[str], find: Finder) -> tuple[Path, ...]:
    for name in names:
        if (path := find(name)) is None:
            continue
        if not name.endswith(".index.json"):
            return (path,)
        shards = [find(shard) for shard in sorted(set(read_json(path).get("weight_map", {}).values()))]
        if shards and None not in shards:
            return tuple(filter(None, shards))
    raise InputError(f"Model '{model}' has no complete {USUAL_WEIGHTS[0]}: name the weights file itself.")


def read_json(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} can't be read as JSON ({error}): fix or delete it.") from error
    return content if isinstance(content, dict) else {}


@functools.cache
def _file_hash(path: Path, size: int, mtime: int) -> str:
    """`size` and `mtime` are there to make a changed file miss the memo."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
