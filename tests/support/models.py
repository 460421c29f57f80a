"""A model small enough for every test, written without importing torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

CHANNELS = (32, 48, 64, 96)
TINY_DIM = CHANNELS[-1]


def tiny_model(folder, seed=0):
    """Write a seeded timm ResNet into `folder` and return the name to embed with. It is best at size 32.

    Its stem blurs, so resized and re-encoded copies stay close. Its later filters respond to layout, and tanh
    in place of ReLU gives features of both signs, so different pictures are far apart.
    """
    rng = np.random.default_rng(seed)
    weights = {}

    def add(conv, norm, kernel):
        weights[f"{conv}.weight"] = np.ascontiguousarray(kernel, np.float32)
        for name, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{name}"] = np.full(len(kernel), value, np.float32)

    def random(outputs, inputs, side, gain):
        return rng.normal(0, gain / (side * inputs**0.5), (outputs, inputs, side, side))

    add("conv1", "bn1", random(64, 3, 1, 0.5) * np.full((7, 7), 1 / 49))
    inputs = 64
    for stage, width in enumerate(CHANNELS, 1):
        block = f"layer{stage}.0"
        edges = random(width, inputs, 3, 1.2)
        add(f"{block}.conv1", f"{block}.bn1", edges - edges.mean((2, 3), keepdims=True))
        add(f"{block}.conv2", f"{block}.bn2", random(width, width, 3, 1.2))
        add(f"{block}.downsample.0", f"{block}.downsample.1", random(width, inputs, 1, 0.3))
        inputs = width

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    shape = {"layers": [1, 1, 1, 1], "channels": CHANNELS, "act_layer": "tanh"}
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18", "model_args": shape}))
    return str(folder)
