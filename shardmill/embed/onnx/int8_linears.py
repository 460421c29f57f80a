"""int8 for transformers: each linear layer's input is scaled afresh for each picture."""

from collections.abc import Sequence

import numpy as np

from shardmill.embed.onnx.calibration import Ranges, observe
from shardmill.embed.onnx.graph import Graph, Node
from shardmill.embed.onnx.int8_weights import quantize_weights
from shardmill.embed.onnx.linears import absorb_followers, roundable_linears

# Calibration only balances channels here, and never clips, so few will do.
PICTURES = 8


def quantize_linears(graph: Graph, pictures: Sequence[np.ndarray]) -> bool:
    """Rewrite the graph in place. False if it has nothing to quantise."""
    by_input: dict[str, list[Node]] = {}
    for node in roundable_linears(graph):
        by_input.setdefault(node.input[0], []).append(node)
    if not by_input:
        return False
    ranges = observe(graph, list(by_input), -1, pictures[:PICTURES])
    for name, nodes in by_input.items():
        source, centre, gains = _level(graph, name, nodes, ranges[name])
        coded = graph.add_several("DynamicQuantizeLinear", [source], outputs=3)
        for node in nodes:
            weights, bias, result = absorb_followers(graph, node)
            codes, scales = quantize_weights(weights.T * gains)
            # The bias also takes back the shift that rounded weights give to each output's mean.
            mean = ranges[name].mean
            bias = bias + (weights.T * mean).sum(1) - scales * (codes * ((mean - centre) / gains)).sum(1)
            inputs = [coded[0], codes.T, coded[1], scales, coded[2], "", bias]
            graph.add("MatMulIntegerToFloat", inputs, output=result)
    for node in graph.nodes:
        if node.op_type == "Gelu":  # the tanh form takes half the time, and differs by less than a code
            graph.add("FastGelu", node.input, output=node.output[0])
    return True


def _level(graph: Graph, name: str, nodes: list[Node], seen: Ranges) -> tuple[str, np.ndarray, np.ndarray]:
    """An input as (value - centre) / gains, so that a few loud channels don't set the scale for all.

    The weights take the other half of the imbalance (Xiao et al., SmoothQuant).
    """
    weights = np.hstack([graph.constants[node.input[1]] for node in nodes])
    centre = np.zeros_like(seen.mean)
    if len(weights) > weights.shape[1]:  # an MLP's wide middle: a pass over it costs more than it gains
        return name, centre, np.ones_like(centre)
    norm = graph.producers[name]
    after_norm = (
        norm.op_type == "LayerNormalization" and sum(part in graph.constants for part in norm.input) == 2
    )
    if after_norm:
        centre = (seen.high + seen.low) / 2
    reach = np.maximum(seen.high - centre, centre - seen.low)
    strength = np.sqrt((weights**2 / np.maximum((weights**2).mean(0), 1e-20)).mean(1))
    gains = np.sqrt(np.maximum(reach, np.median(reach) / 4 + 1e-12) / np.maximum(strength, 1e-3))
    if not after_norm:
        return graph.add("Mul", [name, 1 / gains]), centre, gains
    scale, shift = (graph.constants[part] for part in norm.input[1:])
    levelled = graph.add(
        norm.op_type, [norm.input[0], scale / gains, (shift - centre) / gains], norm.attribute
    )
    return levelled, centre, gains
