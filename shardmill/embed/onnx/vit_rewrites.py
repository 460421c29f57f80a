"""Rewrites that spare a vision transformer work and leave its result as it is."""

import math

import numpy as np
from onnx import helper

from shardmill.embed.onnx.graph import Graph, Node, attribute
from shardmill.embed.onnx.linears import is_linear
from shardmill.embed.onnx.sessions import Session

# Operators that treat each token alone, and how many of their first inputs may hold tokens.
PER_TOKEN = {
    "Add": 2,
    "Mul": 2,
    "Gelu": 1,
    "Sigmoid": 1,
    "LayerNormalization": 1,
    "MatMul": 1,
    "MultiHeadAttention": 1,
}
MOVES = ("Reshape", "Transpose", "Split", "Squeeze", "Gather", "Slice")
HEADS_FIRST = [0, 2, 1, 3]
HEADS_FIRST_TRANSPOSED = [0, 2, 3, 1]


def fuse_attention(graph: Graph) -> None:
    """One operator in place of the reshapes, transposes, products and softmax that torch exports."""
    for node in graph.nodes:
        if node.op_type != "Reshape" or not (
            merge := _producer(graph, node.input[0], "Transpose", HEADS_FIRST)
        ):
            continue
        mixed = _producer(graph, merge.input[0], "MatMul")
        softmax = mixed and _producer(graph, mixed.input[0], "Softmax")
        scores = softmax and _producer(graph, softmax.input[0], "MatMul")
        if not (mixed and softmax and scores) or attribute(softmax, "axis", -1) not in (-1, 3):
            continue
        queries, query_scale = _unsplit(graph, scores.input[0], HEADS_FIRST)
        keys, key_scale = _unsplit(graph, scores.input[1], HEADS_FIRST_TRANSPOSED)
        values, value_scale = _unsplit(graph, mixed.input[1], HEADS_FIRST)
        names = [queries, keys, values]
        shape, split = graph.shapes.get(node.output[0], ()), graph.shapes.get(mixed.output[0], ())
        same = len(shape) == 3 and all(graph.shapes.get(name) == shape for name in names)
        if same and split[::2] == shape[:2] and value_scale == 1:
            settings = {"num_heads": split[1], "scale": query_scale * key_scale}
            attributes = [helper.make_attribute(*setting) for setting in settings.items()]
            graph.add("MultiHeadAttention", names, attributes, output=node.output[0])


def _producer(graph: Graph, name: str, operator: str, order: list[int] | None = None) -> Node | None:
    node = graph.producers.get(name)
    if node and node.op_type == "Reshape" and graph.shapes.get(node.input[0], ()) == graph.shapes.get(name):
        node = graph.producers.get(node.input[0])
    return node if node and node.op_type == operator and attribute(node, "perm") == order else None


def _unsplit(graph: Graph, name: str, order: list[int]) -> tuple[str, float]:
    """The value before it was split into heads (or ""), and the factor applied to it since."""
    scale = 1.0
    if (product := _producer(graph, name, "Mul")) and np.size(graph.constants.get(product.input[1], ())) == 1:
        name, scale = product.input[0], graph.constants[product.input[1]].item()
    source = name
    while (node := graph.producers.get(source)) and node.op_type in MOVES:
        if not all(each in graph.constants for each in node.input[1:]):
            break
        source = node.input[0]
    shape = graph.shapes.get(source, ())
    if len(shape) != 3 or len(graph.shapes.get(name, ())) != 4:
        return "", scale
    # Exporters arrange these moves in many ways, so see where they take each number.
    places = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    moved = Session(graph.serialize([name], [source]))(places).transpose(np.argsort(order))
    moved = moved.reshape(*moved.shape[:2], -1)
    columns = slice(int(moved.flat[0]), int(moved.flat[0]) + moved.shape[-1])
    if not np.array_equal(moved, places[..., columns]):
        return "", scale
    return source if moved.shape == shape else _some_outputs(graph, source, columns), scale


def _some_outputs(graph: Graph, name: str, columns: slice) -> str:
    """Some of a linear layer's outputs, from a layer of their own (or ""). timm joins the three."""
    node, shape = graph.producers[name], graph.shapes[name]
    biases = [each for each in node.input if np.shape(graph.constants.get(each, 0)) == shape[-1:]]
    if is_linear(graph, node):
        part = graph.add("MatMul", [node.input[0], graph.constants[node.input[1]][:, columns]])
    elif (
        node.op_type == "Add"
        and biases
        and (product := _some_outputs(graph, node.input[node.input[0] == biases[0]], columns))
    ):
        part = graph.add("Add", [product, graph.constants[biases[0]][columns]])
    else:
        return ""
    graph.shapes[part] = (*shape[:-1], columns.stop - columns.start)
    return part


def keep_class_token_only(graph: Graph) -> None:
    """When the output reads one token, the last block need not compute the others."""
    node = graph.producers[graph.output]
    while node.op_type != "Gather":
        if node.op_type not in ("Flatten", "Gemm", "Tanh", "LayerNormalization"):
            return
        node = graph.producers[node.input[0]]
    shape, token = graph.shapes.get(node.input[0], ()), graph.constants.get(node.input[1], -1)
    if len(shape) != 3 or attribute(node, "axis") != 1 or not np.array_equal(token, 0):
        return
    narrowed: dict[str, str] = {}
    whole = _needed_whole(graph, node.input[0])

    def narrow(name: str) -> str:
        if name in graph.constants and graph.constants[name].ndim < 2:
            return name
        if name not in narrowed:
            source = graph.producers.get(name)
            if source and source.op_type in PER_TOKEN and name not in whole:
                count = PER_TOKEN[source.op_type]
                inputs = [*map(narrow, source.input[:count]), *source.input[count:]]
                narrowed[name] = graph.add(source.op_type, inputs, source.attribute)
            else:
                narrowed[name] = graph.add("Slice", [name, *np.array([[0], [1], [-2]], np.int64)])
            if known := graph.shapes.get(name):
                graph.shapes[narrowed[name]] = (*known[:-2], 1, known[-1])
        return narrowed[name]

    graph.add("Gather", [narrow(node.input[0]), node.input[1]], node.attribute, output=node.output[0])


def _needed_whole(graph: Graph, name: str) -> set[str]:
    """The values on the way to `name` of which some operator reads every token."""
    whole: set[str] = set()
    visited = set()
    stack = [(name, False)]
    while stack:
        visited.add(step := stack.pop())
        value, is_whole = step
        if is_whole:
            whole.add(value)
        if node := graph.producers.get(value):
            count = 0 if is_whole else PER_TOKEN.get(node.op_type, 0)
            steps = {(source, index >= count) for index, source in enumerate(node.input)}
            stack += steps - visited
    return whole
