"""The ranges that a graph's values take on a few pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.embed.onnx.graph import Graph
from shardmill.embed.onnx.sessions import Session
from shardmill.threads import thread_map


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

    by_picture = thread_map(lambda pixels: list(map(summary, session.outputs(pixels[None]))), pictures)
    ranges = {}
    for name, summaries in zip(names, zip(*by_picture, strict=True), strict=True):
        low, high, mean = np.stack(summaries, axis=1)
        ranges[name] = Ranges(low.min(0), high.max(0), mean.mean(0))
    return ranges
