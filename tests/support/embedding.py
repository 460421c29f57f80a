"""Embedding in one call, and the plain PyTorch that it must agree with."""

import io

import numpy as np
from PIL import Image

from shardmill import embed
from shardmill.samples.features import FeatureSpec

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def embedder(model, size=32, **options):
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
