"""Linear layers in an exported graph."""

import numpy as np

from shardmill.embed.onnx.graph import Graph, Node


def is_linear(graph: Graph, node: Node) -> bool:
    return node.op_type == "MatMul" and np.ndim(graph.constants.get(node.input[1], 0)) == 2


def roundable_linears(graph: Graph) -> list[Node]:
    """All but the first MLP's, where rounding erases what tells flat patches apart."""
    linears = [node for node in graph.nodes if is_linear(graph, node)]
    for place, node in enumerate(linears[1:], 1):
        inputs, outputs = graph.constants[node.input[1]].shape
        if outputs < inputs:  # an MLP's second layer
            return linears[: place - 1] + linears[place + 1 :]
    return linears


def absorb_followers(graph: Graph, node: Node) -> tuple[np.ndarray, np.ndarray, str]:
    """A linear layer's weights with the bias and layer scale after it, and the value that those end in."""
    weights, result = graph.constants[node.input[1]], node.output[0]
    bias = np.zeros(weights.shape[1], np.float32)
    for operator in ("Add", "Mul"):
        if follower := graph.sole_reader(result, operator):
            vector = graph.constants.get(follower.input[follower.input[0] == result])
            if vector is not None and vector.shape == bias.shape:
                weights, bias = (weights, vector) if operator == "Add" else (weights * vector, bias * vector)
                result = follower.output[0]
    return weights, bias, result
