"""A torch network as a checked ONNX graph for one picture of a fixed size."""

import io
import logging
from unittest import mock

import numpy as np
import torch

from shardmill.embed.models.networks import Network
from shardmill.embed.onnx.graph import Graph
from shardmill.embed.onnx.sessions import Session, fold_constants
from shardmill.embed.onnx.vit_rewrites import fuse_attention, keep_class_token_only
from shardmill.embed.quiet import first_line, quiet

OPSET = 20
# Protocol buffers end at 2 GB.
MOST_PARAMETERS = 450_000_000
TOLERANCE = 1e-3

log = logging.getLogger(__name__)


def export(network: Network, pixels: np.ndarray) -> bytes:
    """Empty if the network doesn't export, or if its graph computes something else."""
    if sum(parameter.numel() for parameter in network.parameters()) > MOST_PARAMETERS:
        return b""
    example = torch.from_numpy(pixels)[None]
    traced = io.BytesIO()
    try:
        # torch's own log would print a graph that fails on stdout, and it has no switch that works.
        with quiet("torch.onnx", "transformers"), mock.patch("torch._C._jit_onnx_log", create=True):
            expected = network(example)[0].numpy()
            # The tracing exporter takes a quarter of the time that torch.export's does.
            torch.onnx.export(
                network,
                (torch.zeros_like(example),),
                traced,  # type: ignore[arg-type]
                input_names=["pictures"],
                opset_version=OPSET,
                dynamo=False,
            )
        graph = Graph(fold_constants(traced.getvalue()))
        fuse_attention(graph)
        keep_class_token_only(graph)
        exported = graph.serialize()
        error = np.linalg.norm(Session(exported)(pixels[None]) - expected)
    except (MemoryError, OSError):
        raise  # a passing fault must not be cached as the model's
    except Exception as failure:
        log.info("%s stays on torch: %s", network.spec.model, first_line(failure))
        return b""
    return exported if error <= TOLERANCE * np.linalg.norm(expected) else b""
