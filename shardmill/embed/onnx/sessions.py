"""ONNX Runtime on the caller's thread alone. Many threads may share a session."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


class ExportError(Exception):
    """Why a network has no ONNX graph."""


class Session:
    def __init__(self, graph: bytes) -> None:
        self._session = _open(graph, _options())
        self._inputs = [value.name for value in self._session.get_inputs()]

    @property
    def batch(self) -> int:
        return self._session.get_inputs()[0].shape[0]

    def outputs(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, dict(zip(self._inputs, inputs, strict=True)))

    def bind(self, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> Callable[[], object]:
        """A call that reads and fills these arrays, which the caller keeps alive."""
        binding = self._session.io_binding()
        for name, array in zip(self._inputs, inputs, strict=True):
            binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        for value, array in zip(self._session.get_outputs(), outputs, strict=True):
            binding.bind_output(value.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        return functools.partial(self._session.run_with_iobinding, binding)

    def __call__(self, pictures: np.ndarray) -> np.ndarray:
        return self.outputs(pictures)[0]


def fold_constants(graph: bytes) -> bytes:
    """The graph with shapes and position embeddings worked out, still free of anything tied to this CPU."""
    options = _options()
    options.graph_optimization_level = type(options.graph_optimization_level).ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = os.path.join(folder, "folded.onnx")
        _open(graph, options, without=["MatMulAddFusion"])
        return Path(options.optimized_model_filepath).read_bytes()


def _options() -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return options


def _open(graph: bytes, options: Any, without: list[str] | None = None) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], disabled_optimizers=without)
