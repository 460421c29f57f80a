"""Reading weights as people save them, and telling the architecture from keys and shapes."""

import argparse
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from shardmill.embed.quiet import first_line
from shardmill.errors import InputError

Weights = dict[str, torch.Tensor]

# Self-supervised checkpoints hold two networks; these are the ones that their authors evaluate.
PREFERRED_COPIES = ("teacher", "encoder_q", "base_encoder", "ema")
VIT_HEAD_WIDTH = 64


def read_weights(paths: tuple[Path, ...]) -> Weights:
    """Every tensor in the files, with nested dictionaries flattened into dotted names."""
    weights: Weights = {}
    for path in paths:
        try:
            if path.suffix == ".safetensors":
                weights.update(load_file(path))
            else:
                with torch.serialization.safe_globals([argparse.Namespace]):
                    weights.update(_flatten(torch.load(path, map_location="cpu", weights_only=True), ""))
        except Exception as error:  # a damaged pickle or archive can raise anything
            reason = first_line(error).split(". ")[0]
            raise InputError(
                f"{path} is damaged or holds more than plain weights ({reason}): "
                "save the model's state_dict() with safetensors or torch.save."
            ) from error
    return weights


def _flatten(value: object, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flatten(inner, f"{name}.{key}" if name else str(key))


def backbone(weights: Weights, landmark: str) -> Weights:
    """The network that has the key `landmark`, without wrappers' prefixes such as `module.`."""
    prefixes = [key.removesuffix(landmark) for key in weights if f".{key}".endswith(f".{landmark}")]
    if not prefixes:
        return {}
    prefix = min(
        prefixes, key=lambda text: (not any(word in text for word in PREFERRED_COPIES), text.count("."))
    )
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def recognise(weights: Weights) -> dict[str, Any] | None:
    """A timm config for a ResNet, ResNeXt or plain ViT, or None."""
    if resnet := backbone(weights, "layer4.0.conv2.weight"):
        return _resnet(resnet)
    if vit := backbone(weights, "blocks.0.attn.qkv.weight"):
        return _vit(vit)
    return None


def _count(weights: Weights, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, key)) for key in weights)


def _resnet(weights: Weights) -> dict[str, Any]:
    layers = [_count(weights, rf"layer{stage}\.\d+\.conv2\.weight") for stage in (1, 2, 3, 4)]
    if "layer4.0.conv3.weight" not in weights:
        return {"architecture": "resnet18", "model_args": {"layers": layers}}
    width, group_width = weights["layer4.0.conv2.weight"].shape[:2]
    shape = {"layers": layers, "cardinality": width // group_width, "base_width": group_width // 8}
    return {"architecture": "resnet50", "model_args": shape}


def _vit(weights: Weights) -> dict[str, Any] | None:
    patches = weights.get("patch_embed.proj.weight")
    # Shapes don't show the number of heads, so only the sizes whose heads are 64 wide by custom will do.
    if patches is None or len(patches) not in (192, 384, 768, 1024):
        return None
    shape: dict[str, Any] = {
        "embed_dim": len(patches),
        "patch_size": patches.shape[-1],
        "num_heads": len(patches) // VIT_HEAD_WIDTH,
        "depth": _count(weights, r"blocks\.\d+\.attn\.qkv\.weight"),
        "init_values": 1.0 if "blocks.0.ls1.gamma" in weights else None,
    }
    if (registers := weights.get("register_tokens", weights.get("reg_token"))) is not None:
        shape |= {"reg_tokens": registers.shape[1], "no_embed_class": True}
    return {"architecture": "vit_small_patch16_224", "model_args": shape}
