"""Which models have a text tower beside their image tower, and what each takes. It imports no torch."""

import math
from typing import Any

from shardmill.embed.models.files import description
from shardmill.errors import InputError

# By model type: the tokens of a text, where the config leaves that out.
_TOKENS = {"clip": 77, "siglip": 64, "siglip2": 64}


def has_text_tower(config: dict[str, Any]) -> bool:
    names = config.get("architectures") or ["Model"]
    return config.get("model_type") in _TOKENS and str(names[0]).endswith("Model")


def reads_text(model: str) -> bool:
    return has_text_tower(description(model))


def token_count(model: str) -> int:
    """Raises InputError unless the model has a text tower."""
    if not has_text_tower(config := description(model)):
        raise InputError(
            f"Model '{model}' can't compare pictures with text: name a CLIP or a SigLIP in transformers' "
            "format, such as google/siglip-base-patch16-224."
        )
    return int(
        (config.get("text_config") or {}).get("max_position_embeddings", _TOKENS[config["model_type"]])
    )


def trained_size(model: str) -> int:
    """The side of the pictures that the model was trained on, as far as its files tell."""
    config = description(model)
    tower = config.get("vision_config") or config
    if config.get("model_type") == "siglip2":
        return int(math.isqrt(tower.get("num_patches", 256)) * tower.get("patch_size", 16))
    stated = config.get("pretrained_cfg", config).get("input_size") or tower.get("image_size")
    side = stated[-1] if isinstance(stated, list) else stated
    return side if isinstance(side, int) else 224
