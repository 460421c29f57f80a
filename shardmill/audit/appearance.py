"""How unusual a picture's tones, colours and edges are in its dataset.

To a model, a page among a thousand kinds of object is one more kind. Its pixels tell it from them all.
"""

import io

import numpy as np
from PIL import Image

from shardmill.audit.evidence import Evidence
from shardmill.audit.memo import Kind
from shardmill.samples.blocks import blocks

_SIDE = 48
_MEASURES = np.dtype((np.float32, 4))
# How much each measure varies among ordinary photographs.
_SPREADS = np.array([0.35, 0.8, 35, 0.035], np.float32)


def oddness(evidence: Evidence, images: np.ndarray, usual_images: np.ndarray) -> np.ndarray:
    """How much farther each picture is from the nearest twentieth of the usual ones than they are."""

    def measure(numbers: np.ndarray) -> np.ndarray:
        return np.array(list(map(_measures, evidence.previews(numbers))), np.float32)

    own, usual = (
        evidence.recall(Kind.APPEARANCE, _MEASURES, measure, each) / _SPREADS
        for each in (images, usual_images)
    )
    rank = max(2, len(usual) // 20)

    def reach(measures: np.ndarray) -> np.ndarray:
        return np.partition(np.linalg.norm(measures[:, None] - usual, axis=2), rank)[:, rank]

    return np.concatenate([reach(own[part]) for part in blocks(len(own), 1024)]) - np.median(reach(usual))


def _measures(preview: bytes) -> list[float]:
    """The entropy of its tones, its colourfulness, its brightness, and how oblique its edges are."""
    picture = (
        Image.open(io.BytesIO(preview)).convert("YCbCr").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    )
    light, blue, red = (np.asarray(band, np.float32) for band in picture.split())
    shares = np.bincount(light.astype(np.uint8).ravel() >> 3) / light.size
    shares = shares[shares > 0]
    across, down = np.abs(np.diff(light, axis=1))[:-1], np.abs(np.diff(light, axis=0))[:, :-1]
    return [
        -(shares * np.log2(shares)).sum(),
        np.log1p(np.hypot(blue.std(), red.std())),
        light.mean(),
        np.minimum(across, down).sum() / (across.sum() + down.sum() + 1),
    ]
