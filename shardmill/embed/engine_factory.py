"""Opening a model's engine: ONNX Runtime for fp32 and int8 on a CPU, and torch for the rest."""

import dataclasses
import functools
import threading
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING

from shardmill.embed.devices import BLOCKS, CPU_ONLY
from shardmill.embed.engines import CoreEngine, Engine
from shardmill.embed.machine_cache import cached
from shardmill.embed.models.files import locate
from shardmill.embed.onnx.sessions import ExportError, Session
from shardmill.embed.probes import calibration_pixels, trial_pixels
from shardmill.samples.features import FeatureSpec

if TYPE_CHECKING:
    from shardmill.embed.models.networks import Network

# Raise it when the same spec, revision and precision come to give other vectors.
VERSION = 4
_FAILED = b"failed: "


@dataclass(frozen=True)
class Model:
    """A spec pinned to a revision, without what the network never sees."""

    spec: FeatureSpec
    revision: str

    @classmethod
    def of(cls, spec: FeatureSpec, revision: str) -> "Model":
        return cls(dataclasses.replace(spec, flip=False, precision="auto"), revision)

    def key(self, *more: object) -> list[object]:
        """For the machine's cache. It leaves out the name, so a moved model is not exported again."""
        shape = dataclasses.astuple(dataclasses.replace(self.spec, model=""))
        return [VERSION, self.revision, shape, _library_versions(), *more]

    def open(self, precision: str, device: str) -> Engine | None:
        """A new engine, or None if the model has no form in that precision."""
        if device == "cpu" and precision in ("fp32", "int8") and self.spec.preprocessing != "native":
            graph = self._float_graph() if precision == "fp32" else self._int8_graph()
            if graph:
                session = Session(graph)
                return CoreEngine(session, session.batch)
        if precision == BLOCKS and self.spec.preprocessing != "native" and (steps := self._block_program()):
            from shardmill.embed.blocks.program import BlockProgram

            program = BlockProgram(steps)
            return CoreEngine(program, program.batch)
        if precision in CPU_ONLY:
            return None
        from shardmill.embed.torch_engines import gpu_engine, infer_on_this_core

        if device != "cpu":
            return gpu_engine(self._network(), device, precision)
        network = self._network().place(device, precision)
        return CoreEngine(functools.partial(infer_on_this_core, network), in_torch=True)

    def _network(self) -> "Network":
        files = locate(self.spec.model, self.revision)
        from shardmill.embed.models.networks import build_network

        return build_network(files, self.spec)

    def export_failure(self) -> str | None:
        exported = self._exported()
        return exported.removeprefix(_FAILED).decode() if exported.startswith(_FAILED) else None

    def _float_graph(self) -> bytes:
        return b"" if (exported := self._exported()).startswith(_FAILED) else exported

    def _exported(self) -> bytes:
        """The graph, or the reason why there is none."""

        def build() -> bytes:
            from shardmill.embed.onnx.export import export

            try:
                return export(self._network(), trial_pixels(self.spec, 1)[0])
            except ExportError as error:
                return _FAILED + str(error).encode(errors="replace")

        return cached("onnx", self.key("exported"), build)

    def _int8_graph(self) -> bytes:
        def build() -> bytes:
            from shardmill.embed.onnx.graph import Graph
            from shardmill.embed.onnx.int8_convs import quantize_convs
            from shardmill.embed.onnx.int8_linears import quantize_linears
            from shardmill.embed.onnx.small_input_rewrites import flatten_small_convs, take_batches

            if not (exported := self._float_graph()):
                return b""
            graph, pixels = Graph(exported), calibration_pixels(self.spec)
            if not (quantize_linears(graph, pixels) or quantize_convs(graph, pixels)):
                return b""
            take_batches(graph)
            flatten_small_convs(graph)
            return graph.serialize()

        return cached("onnx", self.key("int8"), build)

    def _block_program(self) -> bytes:
        def build() -> bytes:
            from shardmill.embed.blocks.from_onnx import block_program
            from shardmill.embed.onnx.graph import Graph
            from shardmill.embed.onnx.small_input_rewrites import take_batches

            if not (exported := self._float_graph()):
                return b""
            graph = Graph(exported)
            take_batches(graph)
            return block_program(graph)

        return cached("safetensors", self.key(BLOCKS), build)


_open_once = functools.cache(Model.open)
_opening = threading.Lock()


def shared_engine(model: Model, precision: str, device: str) -> Engine | None:
    """`Model.open`, once a process."""
    with _opening:
        return _open_once(model, precision, device)


@functools.cache
def _library_versions() -> tuple[str, ...]:
    """A model that didn't export gets another try after an upgrade."""
    names = ("torch", "timm", "transformers", "onnxruntime")
    return tuple(found.version for name in names for found in metadata.distributions(name=name))
