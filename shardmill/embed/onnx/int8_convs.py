"""int8 for convolutional networks: fixed scales, and activations that stay in uint8 from layer to layer."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardmill.embed.onnx.calibration import Ranges, observe
from shardmill.embed.onnx.convs import roundable_convs_and_sums
from shardmill.embed.onnx.graph import Graph, Node, attribute
from shardmill.embed.onnx.int8_weights import quantize_weights

# Drawn pictures excite early layers as photographs do, but not the late ones, which respond to objects.
# So with depth (0 to 1), each channel's own range counts for less, and the whole range gets more headroom.
GAINS_END = 0.75
DEEPEST_HEADROOM = 0.75
LEAST_GAIN = 0.2
# A smaller feature map stays in floating point: calibration would see too few of its values.
LEAST_POSITIONS = 25


@dataclass(frozen=True)
class Coding:
    """value = (code - zero) * scale * gain[channel]. Only the weights on either side know of the gains."""

    low: float
    high: float
    gains: np.ndarray

    @property
    def scale(self) -> np.float32:
        return np.float32((self.high - self.low) / 255)

    @property
    def zero(self) -> np.uint8:
        return np.uint8(round(-self.low / self.scale))


def quantize_convs(graph: Graph, pictures: Sequence[np.ndarray]) -> bool:
    """Rewrite the graph in place. False if it has nothing to quantise."""
    every = _layers(graph)
    layers = [
        (node, result) for node, result in every if math.prod(graph.shapes[result][2:]) >= LEAST_POSITIONS
    ]
    if not layers:
        return False
    names = list(dict.fromkeys(name for node, result in layers for name in (*_operands(node), result)))
    ranges = observe(graph, names, 1, pictures)
    codings: dict[str, Coding] = {}
    for group in _summed_together(layers, names):
        depth = max(map(names.index, group)) / len(names) * len(layers) / len(every)
        codings |= _codings({name: ranges[name] for name in group}, depth)
    for node, result in layers:
        if node.op_type == "Add" and result != node.output[0]:
            # Under a ReLU, a term need not reach lower than the other term can lift it.
            for term, other in itertools.permutations(node.input):
                if graph.sole_reader(term, "Add"):
                    codings[term] = replace(codings[term], low=max(codings[term].low, -codings[other].high))

    coded: dict[str, str] = {}

    def operand(name: str) -> list[object]:
        coding = codings[name]
        if name not in coded:
            levelled = graph.add("Mul", [name, 1 / coding.gains[:, None, None]])
            coded[name] = graph.add("QuantizeLinear", [levelled, coding.scale, coding.zero])
        return [coded[name], coding.scale, coding.zero]

    for node, result in layers:
        coding = codings[result]
        inputs = [part for name in _operands(node) for part in operand(name)]
        if node.op_type == "Add":
            coded[result] = graph.add("QLinearAdd", [*inputs, coding.scale, coding.zero])
        else:
            source = node.input[0]
            weights, scales, bias = _conv_constants(graph, node, codings[source], coding, ranges[source].mean)
            inputs += [weights, scales, np.zeros(len(scales), np.int8), coding.scale, coding.zero, bias]
            coded[result] = graph.add("QLinearConv", inputs, node.attribute)
        # For any reader that stays in floating point. The others never reach these nodes.
        levelled = graph.add("DequantizeLinear", [coded[result], coding.scale, coding.zero])
        graph.add("Mul", [levelled, coding.gains[:, None, None]], output=result)
    return True


def _layers(graph: Graph) -> list[tuple[Node, str]]:
    """The nodes to quantise, each with the value that it ends in: clipping to uint8 does a following ReLU."""
    nodes = roundable_convs_and_sums(graph)
    return [(node, (graph.sole_reader(node.output[0], "Relu") or node).output[0]) for node in nodes]


def _codings(group: dict[str, Ranges], depth: float) -> dict[str, Coding]:
    reach = np.max([np.maximum(seen.high, -seen.low) for seen in group.values()], axis=0)
    usual = max(np.median(reach), reach.max() / 255, 1e-12)
    gains = np.maximum(reach / usual, LEAST_GAIN) ** max(0, 1 - depth / GAINS_END)
    headroom = 1 + DEEPEST_HEADROOM * depth**3
    codings = {}
    for name, seen in group.items():
        low = headroom * min((seen.low / gains).min(), 0)
        high = headroom * max((seen.high / gains).max(), 1e-6)
        codings[name] = Coding(low, high, gains)
    return codings


def _operands(node: Node) -> list[str]:
    return list(node.input) if node.op_type == "Add" else [node.input[0]]


def _summed_together(layers: list[tuple[Node, str]], names: list[str]) -> set[frozenset[str]]:
    """Values that meet in a sum must share their channels' gains."""
    groups = {name: frozenset([name]) for name in names}
    for node, result in layers:
        if node.op_type == "Add":
            merged = groups[result].union(*(groups[name] for name in node.input))
            groups.update(dict.fromkeys(merged, merged))
    return set(groups.values())


def _conv_constants(
    graph: Graph, node: Node, source: Coding, result: Coding, mean: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """int8 weights, their scales and the int32 bias."""
    weights, bias = graph.weights_and_bias(node)
    groups = attribute(node, "group", 1)

    def per_weight(channels: np.ndarray) -> np.ndarray:
        return np.repeat(channels.reshape(groups, -1), len(weights) // groups, axis=0)[:, :, None, None]

    weights = weights * per_weight(source.gains) / result.gains[:, None, None, None]
    codes, scales = quantize_weights(weights)
    # Rounded weights shift each output's mean, and the bias can take that back.
    lost = weights - codes * scales[:, None, None, None]
    bias = bias / result.gains + (lost * per_weight(mean / source.gains)).sum((1, 2, 3))
    # A dead filter's weights are too small to carry its bias in an int32.
    least = np.abs(bias) / source.scale / 2**30
    codes[scales < least] = 0
    scales = np.maximum(scales, least)
    return codes, scales, np.rint(bias / source.scale / scales).astype(np.int32)
