"""What both kinds of quantisation share: activations' ranges, and weights that can't overflow."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.embed.graph import Graph
from shardmill.embed.sessions import Session
from shardmill.embed.threads import map_on_cores


@dataclass(frozen=True)
class Ranges:
    """One number a channel, over all calibration pictures."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray


def observe(
    graph: Graph, names: Sequence[str], axis: int, pictures: Sequence[np.ndarray]
) -> dict[str, Ranges]:
    session = Session(graph.serialize(names))

    def summary(values: np.ndarray) -> np.ndarray:
        others = tuple(np.delete(np.arange(values.ndim), axis))
        return np.stack([values.min(others), values.max(others), values.mean(others)])

    by_picture = map_on_cores(lambda pixels: list(map(summary, session.outputs(pixels[None]))), pictures)
    ranges = {}
    for name, summaries in zip(names, zip(*by_picture, strict=True), strict=True):
        low, high, mean = np.stack(summaries, axis=1)
        ranges[name] = Ranges(low.min(0), high.max(0), mean.mean(0))
    return ranges


def quantize_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights (outputs, inputs, ...) as int8, with a scale for each output.

    Without VNNI, x86 adds the products of two adjacent inputs in a saturating int16. The usual cure gives up
    a bit of every weight. It is enough that no two adjacent weights sum past 128, as 255 * 128 fits.
    """
    outputs, inputs = weights.shape[:2]
    flat = weights.reshape(outputs, inputs, -1)
    pairs = 2 * flat if inputs % 2 else flat[:, 0::2] + flat[:, 1::2]
    reach = np.maximum(np.abs(flat).max((1, 2)), np.abs(pairs).max((1, 2)))
    scales = np.maximum(reach / 127, 1e-12).astype(np.float32)
    return np.rint(flat / scales[:, None, None]).astype(np.int8).reshape(weights.shape), scales
