"""Embedding in one call, and the plain PyTorch that it must agree with."""

import dataclasses
import io

import numpy as np
import pytest
from PIL import Image

from shardmill import embed
from shardmill.embed.devices import BLOCKS, fast_precisions
from shardmill.samples.features import FeatureSpec

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
needs_blocks = pytest.mark.skipif(BLOCKS not in fast_precisions("cpu"), reason="needs AVX2, on Linux")
IN_BLOCKS = pytest.param(BLOCKS, marks=needs_blocks)


def embedder(model, size=32, **options):
    if options.get("precision") == BLOCKS:  # a recipe can't name it
        exact = embedder(model, size, **options | {"precision": "fp32"})
        return embed.load(exact.spec, dataclasses.replace(exact.resolved, precision=BLOCKS), "cpu")
    spec = FeatureSpec(str(model), size, **options)
    return embed.load(spec, embed.resolve(spec, "cpu"), "cpu")


def tensors(photos, *steps, normalisation=IMAGENET):
    import torch
    from torchvision import transforms

    convert = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(*normalisation)])
    return torch.stack([convert(Image.open(io.BytesIO(data)).convert("RGB")) for data in photos])


def whole(photos, size=32, normalisation=IMAGENET):
    return tensors(
        photos,
        lambda picture: picture.resize((size, size), Image.Resampling.BICUBIC),
        normalisation=normalisation,
    )


def cosines(first, second):
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def assert_same(found, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(found, expected, atol=2e-4 * np.abs(expected).max())
