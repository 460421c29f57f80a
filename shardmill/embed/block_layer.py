"""A linear layer or a convolution in int8 blocks, on channels-last float32 values."""

from dataclasses import dataclass

import numpy as np

from shardmill.embed.block_kernels import ACTIVATIONS, NORM, OFFSET, PANEL, TILE_ROWS, WIDEST_BLOCK, kernels
from shardmill.embed.weights import quantize_weights
from shardmill.knn.arrays import aligned_empty

# Half of the second-level cache of the CPUs that take this path.
CACHED_BYTES = 192 << 10
ALPHA = 0.5


def fits_blocks(outputs: int, inputs: int) -> bool:
    return outputs % PANEL == inputs % PANEL == 0


@dataclass(frozen=True)
class BlockLayer:
    """Each position is scaled by itself, so a result depends on nothing but the positions that it reads."""

    lines: np.ndarray  # uint8 (panels, taps, blocks, lines, 64), as the kernel reads them
    gains: np.ndarray
    bias: np.ndarray
    sources: np.ndarray  # (..., taps): the position that each result reads, or their count for padding
    activation: np.ndarray  # its place in ACTIVATIONS

    @classmethod
    def of(cls, weights: np.ndarray, bias: np.ndarray, sources: np.ndarray, activation: str) -> "BlockLayer":
        """From weights (outputs, inputs, taps)."""
        outputs, inputs, taps = weights.shape
        width = max(width for width in range(PANEL, WIDEST_BLOCK + 1, PANEL) if inputs % width == 0)
        # A channel with strong weights gets more of its block's codes.
        strength = np.sqrt(np.square(weights).mean((0, 2)))
        gains = np.maximum(strength / max(strength.max(), 1e-30), 1e-3) ** ALPHA
        blocks = (weights.transpose(0, 2, 1) / gains).reshape(-1, width)
        halves = np.square(blocks).reshape(-1, width // 4, 2, 2).sum((1, 3))
        codes, scales = quantize_weights(blocks, np.sqrt(halves.max(1)) / NORM)
        starts = (-OFFSET * codes.reshape(-1, width // 4, 2, 2).sum((1, 3))).astype(np.int16)
        words = np.hstack([starts.view(np.int32), scales.view(np.int32)[:, None], codes.view(np.int32)])
        words = words.reshape(outputs // PANEL, PANEL, taps, inputs // width, -1).transpose(0, 2, 3, 4, 1)
        return cls(
            np.ascontiguousarray(words),
            gains.astype(np.float32),
            bias.astype(np.float32),
            sources.astype(np.int32),
            np.array(ACTIVATIONS.index(activation)),
        )

    def outputs(self, values: np.ndarray, residual: np.ndarray | None = None) -> list[np.ndarray]:
        encode, multiply = kernels()
        panels, taps, blocks = self.lines.shape[:3]
        values = np.ascontiguousarray(values, np.float32).reshape(-1, len(self.gains))
        width = len(self.gains) // blocks
        records = np.empty((len(values) + 1, blocks * (width + 4)), np.uint8)
        records[-1] = 0  # padding, with scales of zero
        encode(*(array.ctypes.data for array in (values, self.gains, records)), len(values), blocks, width)
        out = aligned_empty((*self.sources.shape[:-1], len(self.bias)), np.float32)
        if residual is not None:
            residual = np.ascontiguousarray(residual, np.float32).reshape(out.shape)
        # Weights that stay in the cache meet one tile of rows at a time, so results are written in order.
        tiles = 1 if self.lines.nbytes <= CACHED_BYTES else max(8, CACHED_BYTES // (TILE_ROWS * records.shape[1]))
        arrays = records, self.sources, self.lines, self.bias, residual, out
        multiply(
            *(0 if array is None else array.ctypes.data for array in arrays),
            *(self.sources.size // taps, tiles, panels, taps, blocks, width, int(self.activation)),
        )
        return [out]
