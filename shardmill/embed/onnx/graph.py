"""An ONNX graph that is easy to rewrite: add new nodes, and `serialize` keeps those that the output needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Node = Any  # onnx.NodeProto

RUNTIME_DOMAIN = "com.microsoft"
RUNTIME_OPERATORS = {"FastGelu", "MatMulIntegerToFloat", "MultiHeadAttention", "QLinearAdd"}


class Graph:
    def __init__(self, serialized: bytes) -> None:
        model = onnx.load_from_string(serialized)
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        # Inferring shapes copies the model several times, and needs only the weights' shapes.
        for tensor in model.graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
                tensor.ClearField("raw_data")
        graph = onnx.shape_inference.infer_shapes(model).graph
        # Of the pictures, and of the float32 values whose shape is known.
        self.shapes = {
            value.name: tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim)
            for value in (*graph.input, *filter(_is_fixed_float, (*graph.value_info, *graph.output)))
            if value.name not in self.constants
        }
        self.nodes: list[Node] = list(graph.node)
        self.producers: dict[str, Node] = {name: node for node in self.nodes for name in node.output}
        self.output: str = graph.output[0].name
        self.input: str = graph.input[0].name
        self._opset = next(opset.version for opset in model.opset_import if not opset.domain)
        self._ir_version = model.ir_version
        self._names = {*self.constants, *self.producers}

    def readers(self, name: str) -> list[Node]:
        """Of the nodes that the graph came with."""
        return [node for node in self.nodes if name in node.input]

    def sole_reader(self, name: str, operator: str) -> Node | None:
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and readers[0].op_type == operator else None

    def weights_and_bias(self, conv: Node) -> tuple[np.ndarray, np.ndarray]:
        weights, *bias = (self.constants[name] for name in conv.input[1:])
        return weights, bias[0] if bias else np.zeros(len(weights), np.float32)

    def add(
        self, operator: str, inputs: Sequence[Any], attributes: Sequence[Any] = (), *, output: str = ""
    ) -> str:
        """A node over names or arrays. With `output`, it takes the place of that value's producer."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = output or self._fresh_name()
        domain = RUNTIME_DOMAIN if operator in RUNTIME_OPERATORS else None
        node = helper.make_node(operator, names, [output], name=output, domain=domain)
        node.attribute.extend(attributes)
        self.producers[output] = node
        return output

    def add_several(self, operator: str, inputs: Sequence[str], *, outputs: int) -> list[str]:
        names = [self._fresh_name() for _ in range(outputs)]
        self.producers.update(dict.fromkeys(names, helper.make_node(operator, inputs, names, name=names[0])))
        return names

    def _constant(self, value: Any) -> str:
        name = self._fresh_name()
        self.constants[name] = np.asarray(value)
        return name

    def _fresh_name(self) -> str:
        number = len(self._names)
        while f"t{number}" in self._names:
            number += 1
        self._names.add(f"t{number}")
        return f"t{number}"

    def needed(self, outputs: Sequence[str], inputs: Sequence[str] = ()) -> list[Node]:
        """The nodes that lead from `inputs` to `outputs`, in an order that they can run in."""
        nodes: list[Node] = []
        seen = set(inputs)
        stack: list[Any] = list(outputs)
        while stack:
            top = stack.pop()
            if not isinstance(top, str):
                nodes.append(top)
            elif top not in seen and (node := self.producers.get(top)):
                seen.update(node.output)
                stack += [node, *node.input]
        return nodes

    def serialize(self, outputs: Sequence[str] = (), inputs: Sequence[str] = ()) -> bytes:
        """The part of the graph that computes `outputs` from `inputs`, by default its own."""
        outputs, inputs = outputs or [self.output], inputs or [self.input]
        nodes = self.needed(outputs, inputs)
        read = dict.fromkeys(name for node in nodes for name in node.input)

        def described(name: str) -> Any:
            kind = onnx.TensorProto.UINT8 if name == self.input else onnx.TensorProto.FLOAT
            return helper.make_tensor_value_info(name, kind, self.shapes.get(name))

        graph = helper.make_graph(
            nodes,
            "features",
            list(map(described, inputs)),
            list(map(described, outputs)),
            [numpy_helper.from_array(self.constants[name], name) for name in read if name in self.constants],
            # onnx can't infer shapes past the runtime's own operators.
            value_info=[
                described(node.output[0])
                for node in nodes
                if node.domain and node.output[0] in self.shapes and node.output[0] not in outputs
            ],
        )
        opsets = [helper.make_opsetid("", self._opset), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=self._ir_version).SerializeToString()


def _is_fixed_float(value: Any) -> bool:
    tensor = value.type.tensor_type
    fixed = tensor.HasField("shape") and all(axis.dim_value for axis in tensor.shape.dim)
    return fixed and tensor.elem_type == onnx.TensorProto.FLOAT


def attribute(node: Node, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(item) for item in node.attribute if item.name == name), default)
