"""Rewrites for small pictures, where fetching a network's weights takes longer than multiplying by them."""

import math

import numpy as np

from shardmill.embed.graph import Graph, Node, attribute

LARGEST_BATCH = 16
BATCH_PIXELS = 128 * 128
# Operators that treat each picture alone, and name no batch size.
PER_PICTURE = {
    *("Add", "Sub", "Mul", "Div", "Cast", "Transpose", "Flatten", "Gemm"),
    *("Conv", "BatchNormalization", "MaxPool", "AveragePool", "GlobalAveragePool"),
    *("Relu", "Clip", "Gelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
}


def batch_size(graph: Graph) -> int:
    """How many pictures the exported graph should take at once. It follows from the graph alone."""
    if not all(node.op_type in PER_PICTURE for node in graph.nodes):
        return 1
    return min(max(BATCH_PIXELS // math.prod(graph.shapes[graph.input][1:3]), 1), LARGEST_BATCH)


def flatten_small_convs(graph: Graph) -> None:
    """On a map no larger than its kernel, a convolution is cheaper as one product for the whole batch."""
    for node in graph.nodes:
        if not is_dense_conv(graph, node):
            continue
        weights, bias = graph.weights_and_bias(node)
        (_, inputs, *source), (_, outputs, *result) = (
            graph.shapes[node.input[0]],
            graph.shapes[node.output[0]],
        )
        if math.prod(source) > weights[0, 0].size:
            continue
        matrix = np.zeros((outputs, math.prod(result), inputs, math.prod(source) + 1), np.float32)
        for position, sources in enumerate(tap_sources(graph, node, 1)):
            matrix[:, position][..., sources] = weights.reshape(outputs, inputs, -1)
        matrix = matrix[..., :-1].reshape(outputs * math.prod(result), -1)
        flat = graph.add("Flatten", node.input[:1])
        product = graph.add("Gemm", [flat, matrix.T, bias.repeat(math.prod(result))])
        graph.add("Reshape", [product, np.array([0, outputs, *result])], output=node.output[0])


def is_dense_conv(graph: Graph, node: Node) -> bool:
    """A 2-D convolution of known shapes, in which every output channel reads every input channel."""
    return (
        node.op_type == "Conv"
        and attribute(node, "group", 1) == 1
        and attribute(node, "auto_pad", b"NOTSET") == b"NOTSET"
        and all(name in graph.constants for name in node.input[1:])
        and all(len(graph.shapes.get(name, ())) == 4 for name in (node.input[0], node.output[0]))
    )


def tap_sources(graph: Graph, conv: Node, batch: int) -> np.ndarray:
    """(output position, tap): the input position that it reads. One past the last stands for padding."""
    shape = (batch, *graph.shapes[conv.input[0]][2:])
    top, left, bottom, right = attribute(conv, "pads", [0] * 4)
    (down, across), gaps = attribute(conv, "strides", [1, 1]), attribute(conv, "dilations", [1, 1])
    kernel = graph.constants[conv.input[1]].shape[2:]
    positions = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    padded = np.pad(positions, [(0, 0), (top, bottom), (left, right)], constant_values=positions.size)
    reach = [(side - 1) * gap + 1 for side, gap in zip(kernel, gaps, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, (1, 2))  # type: ignore[call-overload]
    return windows[:, ::down, ::across, :: gaps[0], :: gaps[1]].reshape(-1, math.prod(kernel))
