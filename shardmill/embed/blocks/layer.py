"""A linear layer or a convolution in coded blocks, on channels-last float32 values."""

import functools
from collections.abc import Callable

import numpy as np

from shardmill.embed.blocks.codes import CHUNK, INT8, INT16, WIDEST_BLOCK, Coding, encoder
from shardmill.embed.blocks.kernels import ACTIVATIONS, Tile, multiplier
from shardmill.embed.onnx.int8_weights import quantize_weights
from shardmill.machine_code import addresses, aligned_empty

# Well inside the second-level cache of the CPUs that take this path.
CACHED_BYTES = 192 << 10


def fits_blocks(outputs: int, inputs: int) -> bool:
    return outputs % CHUNK == inputs % CHUNK == 0


def code_layer(
    weights: np.ndarray, bias: np.ndarray, sources: np.ndarray, activation: str, coding: Coding
) -> dict[str, np.ndarray]:
    """The arguments of a BlockLayer on any CPU, from weights (outputs, taps, inputs).

    `sources` (rows, taps) has the position that each result reads, or the number of positions for padding.
    """
    outputs, taps, inputs = weights.shape
    width = max(width for width in range(CHUNK, WIDEST_BLOCK + 1, CHUNK) if inputs % width == 0)
    # A channel with strong weights gets more of its block's codes.
    strength = np.sqrt(np.einsum("oti,oti->i", weights, weights))
    gains = np.sqrt(np.maximum(strength / max(strength.max(), 1e-30), 1e-3))
    blocks = np.divide(weights, gains, order="C").reshape(-1, width)
    halves = (np.arange(width)[:, None] // 2 % 2 == [0, 1]).astype(np.float32)
    lengths = np.sqrt([np.einsum("bw,bw,w->b", blocks, blocks, half) for half in halves.T])
    scales = np.maximum(lengths.max(0) / coding.norm, 1e-20)
    if coding == INT8:
        codes, scales = quantize_weights(blocks, scales)
        sums = (codes @ halves).astype(np.int16)
    else:
        codes, sums = np.rint(blocks / scales[:, None]).astype(np.int16), np.zeros((len(blocks), 2), np.int16)
    words = np.hstack([sums.view(np.int32), scales.view(np.int32)[:, None], codes.view(np.int32)])
    return {
        "words": words.reshape(outputs, taps, inputs // width, -1),
        "gains": gains.astype(np.float32),
        "bias": bias.astype(np.float32),
        "sources": np.ascontiguousarray(sources, np.int32),
        "activation": np.array([ACTIVATIONS.index(activation)]),
        "code_size": np.array([coding.size]),
    }


class BlockLayer:
    """Each position is scaled by itself, so a result depends on nothing but the positions that it reads."""

    def __init__(
        self,
        words: np.ndarray,
        gains: np.ndarray,
        bias: np.ndarray,
        sources: np.ndarray,
        activation: np.ndarray,
        code_size: np.ndarray,
    ) -> None:
        self._coding = INT8 if code_size[0] == INT8.size else INT16
        self._tile = Tile.fastest(len(words), self._coding)
        panels = np.moveaxis(words.reshape(-1, self._tile.panel, *words.shape[1:]), 1, -1)
        self._lines = aligned_empty(panels.shape, np.int32)
        self._lines[...] = panels
        # A block's first word is stored as the sums of its halves' codes, from which each tile makes its own.
        first = self._lines[..., 0, :]
        starts = first.view(np.int16).astype(np.int32) * -self._coding.offset
        first[...] = (
            starts.astype(np.int16).view(np.int32)
            if self._tile.narrow
            else starts[..., ::2] + starts[..., 1::2]
        )
        self._gains, self._bias, self._sources, self._activation = gains, bias, sources, int(activation[0])
        self._encode, self._multiply = encoder(self._coding), multiplier(self._tile)

    def bind(
        self, inputs: list[np.ndarray], outputs: list[np.ndarray], scratch: Callable[[int], np.ndarray]
    ) -> Callable[[], object]:
        """A call that fills the output from the input and any residual. The caller keeps the arrays alive."""
        (values, *residual), (out,) = inputs, outputs
        panels, taps, blocks = self._lines.shape[:3]
        channels, rows = len(self._gains), len(self._sources)
        positions, width = values.size // channels, channels // blocks
        record_bytes = self._coding.record_bytes(channels, blocks)
        records = scratch((positions + 1) * record_bytes)
        padding = records[-record_bytes:]
        # Weights that stay in the cache meet one tile of rows at a time, so results are written in order.
        streamed = self._lines.nbytes > CACHED_BYTES
        tiles = max(16, CACHED_BYTES // (self._tile.rows * record_bytes)) if streamed else 1
        encode = functools.partial(
            self._encode, *addresses(values, self._gains, records), positions, blocks, width
        )
        multiply = functools.partial(
            self._multiply,
            *addresses(records, self._sources, self._lines, self._bias),
            *(addresses(*residual) or [0]),
            *addresses(out),
            *(rows, tiles, panels, taps, blocks, width * self._coding.size, self._activation),
        )

        def run() -> None:
            padding.fill(0)
            encode()
            multiply()

        return run
