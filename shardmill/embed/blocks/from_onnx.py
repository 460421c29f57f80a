"""Cutting an exported graph into the steps of a BlockProgram. It needs no calibration."""

import itertools
import math

import numpy as np
from onnx import helper

from shardmill.embed.blocks.attention import code_attention, fits_attention
from shardmill.embed.blocks.codes import INT8, INT16, Coding
from shardmill.embed.blocks.kernels import ACTIVATIONS
from shardmill.embed.blocks.layer import code_layer, fits_blocks
from shardmill.embed.blocks.program import ProgramStep, serialize_steps
from shardmill.embed.onnx.convs import as_one_product, is_dense_conv, roundable_convs_and_sums, tap_sources
from shardmill.embed.onnx.graph import Graph, Node, attribute
from shardmill.embed.onnx.linears import absorb_followers, is_linear, roundable_linears

LAYER = "BlockLayer"
CHANNELS_LAST, CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def block_program(graph: Graph) -> bytes:
    """Empty if the graph doesn't suit. Around grouped convolutions, changing layout costs what is gained."""
    if any(node.op_type == "Conv" and not is_dense_conv(graph, node) for node in graph.nodes):
        return b""
    rewriter = _Rewriter(graph)
    roundable = {node.output[0] for node in (*roundable_convs_and_sums(graph), *roundable_linears(graph))}
    for node in graph.nodes:
        coding = INT8 if node.output[0] in roundable else INT16
        if node.op_type == "Conv" and fits_blocks(*graph.constants[node.input[1]].shape[:2]):
            rewriter.conv(node, coding)
        elif is_linear(graph, node) and fits_blocks(*graph.constants[node.input[1]].shape):
            rewriter.linear(node, coding)
        elif node.op_type == "MultiHeadAttention":
            rewriter.attention(node)
    return serialize_steps(steps) if (steps := _steps(graph, rewriter.layers)) else b""


class _Rewriter:
    """Puts one node in the place of a layer, the residual sum after it, and the activation after that."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.layers: dict[str, dict[str, np.ndarray]] = {}
        self._place = {name: at for at, node in enumerate(graph.nodes) for name in node.output}
        self._turned: dict[str, str] = {}

    def linear(self, node: Node, coding: Coding) -> None:
        if not (shape := self.graph.shapes.get(node.input[0])):
            return
        weights, bias, result = absorb_followers(self.graph, node)
        residual, activation, result = self._ending(node, result)
        self.graph.add(LAYER, [node.input[0], *residual], output=result)
        sources = np.arange(math.prod(shape[:-1]))[:, None]
        self.layers[result] = code_layer(weights.T[:, None], bias, sources, activation, coding)

    def attention(self, node: Node) -> None:
        keys, heads = self.graph.shapes[node.input[1]], attribute(node, "num_heads")
        # A step has each of its inputs once.
        if fits_attention(keys, heads) and len(set(node.input)) == 3:
            self.graph.add(LAYER, node.input, output=node.output[0])
            self.layers[node.output[0]] = code_attention(keys[-1], heads, attribute(node, "scale"))

    def conv(self, node: Node, coding: Coding) -> None:
        graph = self.graph
        weights, bias = graph.weights_and_bias(node)
        batch, _, *sides = graph.shapes[node.input[0]]
        if (matrix := as_one_product(graph, node)) is None:
            weights = weights.reshape(*weights.shape[:2], -1).transpose(0, 2, 1)
            sources = tap_sources(graph, node, batch)
        else:
            weights, bias = matrix.reshape(-1, *matrix.shape[2:]), np.tile(bias, len(matrix))
            sources = np.arange(batch * math.prod(sides)).reshape(batch, -1)
        residual, activation, result = self._ending(node, node.output[0])
        layer = graph.add(LAYER, [self._channels_last(name) for name in (node.input[0], *residual)])
        self._note_turned(result, layer)
        self.layers[layer] = code_layer(weights, bias, sources, activation, coding)
        # For any reader that is no layer. The others never reach this node.
        graph.add("Transpose", [layer], [helper.make_attribute("perm", CHANNELS_FIRST)], output=result)

    def _ending(self, node: Node, result: str) -> tuple[list[str], str, str]:
        """The residual, if any, the activation, and the value that they end in."""
        graph, residual = self.graph, []
        if total := graph.sole_reader(result, "Add"):
            other = total.input[total.input[0] == result]
            # Of two layers that meet in a sum, the later one takes it.
            earlier = self._place.get(other, math.inf) < self._place[node.output[0]]
            if earlier and other != node.input[0] and graph.shapes.get(other, 0) == graph.shapes.get(result):
                residual, result = [other], total.output[0]
        for activation in filter(None, ACTIVATIONS):
            if follower := graph.sole_reader(result, activation):
                return residual, activation, follower.output[0]
        return residual, "", result

    def _channels_last(self, name: str) -> str:
        if name not in self._turned:
            order = helper.make_attribute("perm", CHANNELS_LAST)
            self._note_turned(name, self.graph.add("Transpose", [name], [order]))
        return self._turned[name]

    def _note_turned(self, name: str, turned: str) -> None:
        self._turned[name] = turned
        self.graph.shapes[turned] = tuple(self.graph.shapes[name][axis] for axis in CHANNELS_LAST)


def _steps(graph: Graph, layers: dict[str, dict[str, np.ndarray]]) -> list[ProgramStep]:
    """None if there is no layer, or if a value that passes between steps is no array of known shape."""
    nodes = graph.needed([graph.output])
    runs = [
        list(run) for _, run in itertools.groupby(nodes, lambda node: node.op_type == LAYER and node.name)
    ]
    steps, wanted = [], {graph.output}
    for run in reversed(runs):
        made = [name for node in run for name in node.output]
        read = dict.fromkeys(name for node in run for name in node.input if name)
        inputs = [name for name in read if name not in made and name not in graph.constants]
        outputs = [name for name in made if name in wanted]
        if not (layers and inputs and all(name in graph.shapes for name in outputs)):
            return []
        wanted.update(inputs)
        arrays = layers.get(made[0]) or {"graph": np.frombuffer(graph.serialize(outputs, inputs), np.uint8)}
        shapes = ({name: graph.shapes.get(name, ()) for name in names} for names in (inputs, outputs))
        steps.append(ProgramStep(next(shapes), next(shapes), arrays))
    return steps[::-1]
