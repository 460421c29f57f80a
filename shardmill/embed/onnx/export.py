"""A torch network as a checked ONNX graph for one picture of a fixed size."""

import io

import numpy as np
import torch

from shardmill.embed.models.networks import Network
from shardmill.embed.onnx.graph import Graph
from shardmill.embed.onnx.sessions import ExportError, Session, fold_constants
from shardmill.embed.onnx.vit_rewrites import fuse_attention, keep_class_token_only
from shardmill.embed.quiet import first_line, quiet

OPSET = 20
# Protocol buffers end at 2 GB.
MOST_PARAMETERS = 450_000_000
TOLERANCE = 1e-3


def export(network: Network, pixels: np.ndarray) -> bytes:
    """Raises ExportError if the network doesn't export, or if its graph computes something else."""
    if sum(parameter.numel() for parameter in network.parameters()) > MOST_PARAMETERS:
        raise ExportError(f"it has over {MOST_PARAMETERS:,} parameters")
    example = torch.from_numpy(pixels)[None]
    traced = io.BytesIO()
    try:
        with quiet("torch.onnx", "transformers"):
            expected = network(example)[0].numpy()
            # The tracing exporter takes a quarter of the time that torch.export's does.
            torch.onnx.export(
                network,
                (torch.zeros_like(example),),
                traced,  # type: ignore[arg-type]
                input_names=["pictures"],
                opset_version=OPSET,
                dynamo=False,
                # ONNX Runtime refuses an unknown operator in one line. torch would print the whole graph.
                operator_export_type=torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
            )
        graph = Graph(fold_constants(traced.getvalue()))
        fuse_attention(graph)
        keep_class_token_only(graph)
        exported = graph.serialize()
        error = np.linalg.norm(Session(exported)(pixels[None]) - expected)
    except (MemoryError, OSError):
        raise  # a transient fault must not be cached as the model's
    except Exception as failure:
        raise ExportError(first_line(failure)) from failure
    if not error <= TOLERANCE * np.linalg.norm(expected):
        raise ExportError("its graph gives other vectors")
    return exported
