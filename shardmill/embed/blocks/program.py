"""A network as a row of steps: layers and attention in coded blocks, and ONNX Runtime for the rest."""

import json
import math
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load, save

from shardmill.embed.blocks.attention import BlockAttention
from shardmill.embed.blocks.layer import BlockLayer
from shardmill.embed.onnx.sessions import Session
from shardmill.machine_code import aligned_empty

Shapes = dict[str, tuple[int, ...]]
Work = Session | BlockLayer | BlockAttention


@dataclass(frozen=True)
class ProgramStep:
    """`arrays` has the bytes of an ONNX `graph`, or the arguments of a BlockLayer or a BlockAttention."""

    inputs: Shapes
    outputs: Shapes
    arrays: dict[str, np.ndarray]


def serialize_steps(steps: list[ProgramStep]) -> bytes:
    """The first step must take the pictures, and the last must give the rows."""
    plan = json.dumps([[step.inputs, step.outputs, list(step.arrays)] for step in steps]).encode()
    arrays = {f"{at} {name}": array for at, step in enumerate(steps) for name, array in step.arrays.items()}
    return save({"plan": np.frombuffer(plan, np.uint8), **arrays})


class BlockProgram:
    """Many threads may share one. Each binds the steps to its own arrays once, and then allocates nothing."""

    def __init__(self, serialized: bytes) -> None:
        stored = load(serialized)
        self._steps: list[tuple[Shapes, Shapes, Work]] = []
        for at, (inputs, outputs, names) in enumerate(json.loads(stored["plan"].tobytes())):
            arrays = {name: stored.pop(f"{at} {name}") for name in names}
            self._steps.append((inputs, outputs, _work(arrays)))
        (self._input,), (self._output,) = self._steps[0][0].items(), self._steps[-1][1]
        self.batch = self._input[1][0]
        self._thread = threading.local()

    def __call__(self, pictures: np.ndarray) -> np.ndarray:
        if not hasattr(self._thread, "bound"):
            self._thread.bound = self._bind()
        values, calls = self._thread.bound
        values[self._input[0]][...] = pictures
        for call in calls:
            call()
        return values[self._output].copy()

    def _bind(self) -> tuple[dict[str, np.ndarray], list[Callable[[], object]]]:
        """An array is used again as soon as its value is dead, while it is still in the cache."""
        values = {self._input[0]: np.empty(self._input[1], np.uint8)}
        last_read = {name: at for at, (inputs, _, _) in enumerate(self._steps) for name in inputs}
        del last_read[self._input[0]]
        spare: dict[int, list[np.ndarray]] = defaultdict(list)
        calls = []

        def allocate(outputs: Shapes) -> list[np.ndarray]:
            for name, shape in outputs.items():
                fitting = spare[math.prod(shape)]
                values[name] = fitting.pop().reshape(shape) if fitting else aligned_empty(shape, np.float32)
            return [values[name] for name in outputs]

        def release(inputs: Shapes, at: int) -> None:
            for name in inputs:
                if last_read.get(name) == at:
                    spare[values[name].size].append(values[name])

        def scratch(size: int) -> np.ndarray:
            # The calls know only its address, so it must live as long as the values do.
            return values.setdefault(f"scratch {size}", aligned_empty((size,), np.uint8))

        for at, (inputs, outputs, work) in enumerate(self._steps):
            operands = [values[name] for name in inputs]
            if isinstance(work, Session):
                calls.append(work.bind(operands, allocate(outputs)))
                release(inputs, at)
            else:  # it codes what it reads first, and so may write over it
                release(inputs, at)
                calls.append(work.bind(operands, allocate(outputs), scratch))
        return values, calls


def _work(arrays: dict[str, np.ndarray]) -> Work:
    if "graph" in arrays:
        return Session(arrays["graph"].tobytes())
    return BlockAttention(**arrays) if "heads" in arrays else BlockLayer(**arrays)
