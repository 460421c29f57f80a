"""Rewrites for small pictures, where fetching a network's weights takes longer than multiplying by them."""

import math

import numpy as np

from shardmill.embed.onnx.convs import as_one_product, is_dense_conv
from shardmill.embed.onnx.graph import Graph

LARGEST_BATCH = 16
BATCH_PIXELS = 128 * 128
# Operators that treat each picture alone, and name no batch size.
PER_PICTURE = {
    *("Add", "Sub", "Mul", "Div", "Cast", "Transpose", "Flatten", "Gemm"),
    *("Conv", "BatchNormalization", "MaxPool", "AveragePool", "GlobalAveragePool"),
    *("Relu", "Clip", "Gelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
}


def take_batches(graph: Graph) -> None:
    """Have the exported graph take several pictures at once, if it can. Their number depends on it alone."""
    if all(node.op_type in PER_PICTURE for node in graph.nodes):
        batch = min(max(BATCH_PIXELS // math.prod(graph.shapes[graph.input][1:3]), 1), LARGEST_BATCH)
        graph.shapes = {name: (batch, *shape[1:]) for name, shape in graph.shapes.items()}


def flatten_small_convs(graph: Graph) -> None:
    for node in graph.nodes:
        if is_dense_conv(graph, node) and (matrix := as_one_product(graph, node)) is not None:
            positions, outputs = matrix.shape[:2]
            channels_first = matrix.transpose(3, 2, 1, 0).reshape(-1, outputs * positions)
            bias = graph.weights_and_bias(node)[1].repeat(positions)
            product = graph.add("Gemm", [graph.add("Flatten", node.input[:1]), channels_first, bias])
            graph.add("Reshape", [product, np.array(graph.shapes[node.output[0]])], output=node.output[0])
