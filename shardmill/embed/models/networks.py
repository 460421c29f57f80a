"""A model's files as one torch module, from uint8 pictures to rows of features."""

import inspect
import json
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from shardmill.embed.models.checkpoints import Weights, backbone, read_weights, recognise
from shardmill.embed.models.files import (
    CONFIG,
    PREPROCESSOR,
    ModelFiles,
    has_projection,
    stated_normalisation,
)
from shardmill.embed.models.text_tower import TextTower
from shardmill.embed.models.towers import has_text_tower
from shardmill.embed.quiet import first_line, quiet
from shardmill.errors import InputError
from shardmill.samples.features import FeatureSpec

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NAME_THE_ARCHITECTURE = (
    f'put a {CONFIG} beside it with its timm name, such as {{"architecture": "convnext_tiny"}}'
)


class Network(nn.Module):
    """uint8 pictures (batch, height, width, 3) to float32 rows (batch, dim)."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self, body: nn.Module, spec: FeatureSpec, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        self.body = body
        self.spec = spec
        self.dtype = torch.float32
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, -1, 1, 1))

    def place(self, device: str, precision: str) -> "Network":
        """Normalisation and pooling stay in fp32 whatever the body's precision."""
        self.dtype = DTYPES[precision]
        self.body.to(self.dtype)
        for layer in self.body.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        return self.to(device)

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        if self.spec.preprocessing == "text":
            return self.body(pictures).float().flatten(1)
        pixels = (pictures.permute(0, 3, 1, 2).float() - self.mean) / self.std
        if self.spec.preprocessing in ("crop_via", "whole_via") and self.spec.via != self.spec.size:
            pixels = functional.interpolate(pixels, (self.spec.size, self.spec.size), mode="bicubic")
        features = self.body(pixels.to(self.dtype)).float()
        if not self.spec.grid:
            return features.flatten(1)
        if features.ndim != 4:
            raise ValueError("grid features need a convolutional model, such as a ResNet")
        # MPS pools only sizes that divide evenly.
        features = features.cpu() if features.is_mps else features
        cells = functional.adaptive_avg_pool2d(features, self.spec.grid).permute(0, 2, 3, 1)
        return torch.cat([features.mean((2, 3)), cells.flatten(1)], dim=1)


def build_network(files: ModelFiles, spec: FeatureSpec) -> Network:
    """The fp32 network on the CPU, tried once at the spec's size."""
    build = _from_transformers if "architecture" not in files.config and files.config else _from_timm
    with quiet("timm", "torch"), torch.random.fork_rng(devices=[]):
        weights = read_weights(files.weights)
        try:
            network = build(files, weights, spec).eval().requires_grad_(False)
            side = spec.via or spec.size
            network(torch.zeros(1, 1 if spec.preprocessing == "text" else side, side, 3, dtype=torch.uint8))
        except InputError:
            raise
        except (
            RuntimeError,
            ValueError,
            TypeError,
            KeyError,
            AttributeError,
            AssertionError,
            ImportError,
        ) as error:
            raise InputError(
                f"Model '{files.name}' gives no features for pictures of {spec.size} px "
                f"({first_line(error)}): choose another size or model."
            ) from error
    return network


class _TimmBody(nn.Module):
    def __init__(self, model: Any, as_map: bool) -> None:
        super().__init__()
        self.model = model
        self.as_map = as_map

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        if not self.as_map:
            return self.model(pixels)
        features = self.model.forward_features(pixels)
        return features.permute(0, 3, 1, 2) if getattr(self.model, "output_fmt", "") == "NHWC" else features


def _from_timm(files: ModelFiles, weights: Weights, spec: FeatureSpec) -> Network:
    import timm

    config = files.config or recognise(weights)
    if config is None or not timm.is_model(str(config["architecture"])):
        raise InputError(
            f"The architecture of '{files.name}' is not one that is known: {NAME_THE_ARCHITECTURE}."
        )
    name = config["architecture"]
    defaults = timm.get_pretrained_cfg(name)
    options = {**config.get("model_args", {}), "num_classes": 0}
    if defaults and defaults.fixed_input_size:
        options["img_size"] = spec.size
    model = timm.create_model(name, pretrained=False, **options)
    _fill(model, weights, files)
    # Older hub configs keep these at the top level. A bare checkpoint is taken to be ImageNet's.
    stated = {**(model.pretrained_cfg if files.config else {}), **config, **config.get("pretrained_cfg", {})}
    mean, std = stated.get("mean", IMAGENET_MEAN), stated.get("std", IMAGENET_STD)
    return Network(_TimmBody(model, spec.grid > 0), spec, mean, std)


def _fill(model: nn.Module, weights: Weights, files: ModelFiles) -> None:
    """Heads may be left over, but each of the model's own blocks must match the file exactly."""
    own = [name for name, _ in model.named_parameters()]
    weights = backbone(weights, max(own, key=lambda name: name.count("."))) or weights
    # timm's converter for the family renames upstream keys and resamples position embeddings.
    if convert := getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None):
        weights = convert(weights, model)
    wanted = model.state_dict()
    blocks = {name.split(".")[0] for name in own} - {"head"}
    wrong = [
        name
        for name, value in wanted.items()
        if value.ndim and getattr(weights.get(name), "shape", 0) != value.shape
    ]
    wrong += [name for name in weights if name not in wanted and name.split(".")[0] in blocks]
    if wrong:
        raise InputError(
            f"The weights of '{files.name}' don't fit the architecture (first at {wrong[0]}): "
            f"{NAME_THE_ARCHITECTURE}."
        )
    model.load_state_dict(weights, strict=False)


class _TransformersBody(nn.Module):
    def __init__(self, model: Any, as_map: bool, pooled: bool) -> None:
        super().__init__()
        self.model = model
        self.as_map = as_map
        self.pooled = pooled
        self.method = "get_image_features" if hasattr(model, "get_image_features") else "forward"
        stretches = "interpolate_pos_encoding" in inspect.signature(getattr(model, self.method)).parameters
        self.options = {"interpolate_pos_encoding": True} if stretches else {}

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        output = getattr(self.model, self.method)(pixel_values=pixels, **self.options)
        if isinstance(output, torch.Tensor):
            return output
        if self.as_map:
            return output["last_hidden_state"]
        if output.get("image_embeds") is not None:
            return output["image_embeds"]
        if self.pooled and output.get("pooler_output") is not None:
            return output["pooler_output"]
        states = output["last_hidden_state"]
        if states.ndim == 4:
            return states.mean((2, 3))
        has_class_token = hasattr(getattr(self.model, "embeddings", None), "cls_token")
        return states[:, 0] if has_class_token else states.mean(1)


class _PatchBody(nn.Module):
    """SigLIP 2's NaFlex models take a picture as a row of patches."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.tower = model.vision_model
        self.patch = model.config.vision_config.patch_size

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        count, side = pixels.shape[0], int(pixels.shape[2]) // self.patch
        patches = pixels.reshape(count, 3, side, self.patch, side, self.patch).permute(0, 2, 4, 3, 5, 1)
        shapes = torch.tensor([[side, side]]).expand(count, 2)
        return self.tower(patches.reshape(count, side * side, -1), None, shapes).pooler_output


def _from_transformers(files: ModelFiles, weights: Weights, spec: FeatureSpec) -> Network:
    import transformers

    kind = files.config["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"Model '{files.name}' is of type '{kind}', which transformers {transformers.__version__} lacks, "
            "and code that comes with a model is never run: upgrade transformers or choose another model."
        )
    with quiet("transformers"), ExitStack() as restore:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            restore.callback(transformers.logging.enable_progress_bar)
        # A masked autoencoder would otherwise hide a random part of each picture.
        unmasked = {"mask_ratio": 0.0} if "mask_ratio" in files.config else {}
        config = transformers.CONFIG_MAPPING[kind].from_dict(files.config | unmasked)
        if has_projection(files.config):
            model_class = getattr(transformers, files.config["architectures"][0])
            config = getattr(config, "vision_config", config)
        else:
            model_class = transformers.MODEL_MAPPING[type(config)]
        model, report = model_class.from_pretrained(
            None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
        )
    # A classifier's checkpoint has no pooler, and transformers would make up a random one.
    missing = sorted(name for name in report["missing_keys"] if not name.endswith("num_batches_tracked"))
    if lost := [name for name in missing if "pooler" not in name]:
        raise InputError(
            f"The weights of '{files.name}' lack {lost[0]}: check that they go with its {CONFIG}."
        )
    if spec.preprocessing == "text":
        return Network(TextTower(model), spec, [0.0], [1.0])
    if has_text_tower(files.config):
        del model.text_model  # it would count against the size of a graph, and fill a GPU's memory
    body = _PatchBody(model) if kind == "siglip2" else _TransformersBody(model, spec.grid > 0, not missing)
    return Network(body, spec, *_normalisation(files))


def _normalisation(files: ModelFiles) -> tuple[Sequence[float], Sequence[float]]:
    """Where the file doesn't spell it out, what the library's processor makes of black and of white."""
    if not files.preprocessor:
        return IMAGENET_MEAN, IMAGENET_STD
    if stated := stated_normalisation(files.preprocessor):
        return stated
    from transformers import AutoImageProcessor

    with quiet("transformers"), tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(files.config))
        Path(folder, PREPROCESSOR).write_text(json.dumps(files.preprocessor))
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        pictures = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white")]
        pixels = processor(pictures, return_tensors="pt")["pixel_values"].double()
    black, white = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
    return (black / (black - white)).tolist(), (1 / (white - black)).tolist()
