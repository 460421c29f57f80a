"""Convolutions in an exported graph: which to round, and each as a matrix product."""

import math

import numpy as np

from shardmill.embed.onnx.graph import Graph, Node, attribute


def is_dense_conv(graph: Graph, node: Node) -> bool:
    """A 2-D convolution of known shapes, in which every output channel reads every input channel."""
    return (
        node.op_type == "Conv"
        and attribute(node, "group", 1) == 1
        and attribute(node, "auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
        and all(name in graph.constants for name in node.input[1:])
        and all(len(graph.shapes.get(name, ())) == 4 for name in (node.input[0], node.output[0]))
    )


def roundable_convs_and_sums(graph: Graph) -> list[Node]:
    """All after the stem and the first block, whose signal on smooth pictures is too faint to round."""

    def is_conv(node: Node) -> bool:
        return node.op_type == "Conv" and all(name in graph.constants for name in node.input[1:])

    def is_sum(node: Node) -> bool:
        shapes = {graph.shapes.get(name) for name in (*node.input, *node.output)}
        return node.op_type == "Add" and len(shapes) == 1

    nodes = [
        node
        for node in graph.nodes
        if len(graph.shapes.get(node.output[0], ())) == 4 and (is_conv(node) or is_sum(node))
    ]
    return nodes[next((index for index, node in enumerate(nodes) if is_sum(node)), 0) + 1 :]


def tap_sources(graph: Graph, conv: Node, batch: int) -> np.ndarray:
    """(output position, tap): the input position that it reads. One past the last stands for padding."""
    shape = (batch, *graph.shapes[conv.input[0]][2:])
    top, left, bottom, right = attribute(conv, "pads", [0] * 4)
    (down, across), gaps = attribute(conv, "strides", [1, 1]), attribute(conv, "dilations", [1, 1])
    kernel = graph.constants[conv.input[1]].shape[2:]
    positions = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    padded = np.pad(positions, [(0, 0), (top, bottom), (left, right)], constant_values=positions.size)
    reach = [(side - 1) * gap + 1 for side, gap in zip(kernel, gaps, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, reach, (1, 2))
    return windows[:, ::down, ::across, :: gaps[0], :: gaps[1]].reshape(-1, math.prod(kernel))


def as_one_product(graph: Graph, conv: Node) -> np.ndarray | None:
    """Weights (output position, output, input position, input), if the map is so small that this is cheaper.

    Most taps then meet only padding.
    """
    weights = graph.constants[conv.input[1]]
    weights = weights.reshape(*weights.shape[:2], -1).transpose(0, 2, 1)
    outputs, taps, inputs = weights.shape
    before, after = (math.prod(graph.shapes[name][2:]) for name in (conv.input[0], conv.output[0]))
    if before > taps or before * after > 2 * taps:
        return None
    matrix = np.zeros((after, outputs, before + 1, inputs), np.float32)
    for position, sources in enumerate(tap_sources(graph, conv, 1)):
        matrix[position][:, sources] = weights
    return matrix[:, :, :-1]
