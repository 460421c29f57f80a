"""A linear layer or a convolution in int8 blocks, on channels-last float32 values."""

import functools
from collections.abc import Callable

import numpy as np

from shardmill.embed.block_kernels import (
    ACTIVATIONS,
    NORM,
    OFFSET,
    TILE_ROWS,
    TURN,
    WIDEST_BLOCK,
    Tile,
    encoder,
    multiplier,
)
from shardmill.embed.weights import quantize_weights
from shardmill.machine_code import aligned_empty

# Well inside the second-level cache of the CPUs that take this path.
CACHED_BYTES = 192 << 10


def fits_blocks(outputs: int, inputs: int) -> bool:
    return outputs % TURN == inputs % TURN == 0


def code_layer(
    weights: np.ndarray, bias: np.ndarray, sources: np.ndarray, activation: str
) -> dict[str, np.ndarray]:
    """The arguments of a BlockLayer on any CPU, from weights (outputs, taps, inputs).

    `sources` (rows, taps) has the position that each result reads, or the number of positions for padding.
    """
    outputs, taps, inputs = weights.shape
    width = max(width for width in range(TURN, WIDEST_BLOCK + 1, TURN) if inputs % width == 0)
    # A channel with strong weights gets more of its block's codes.
    strength = np.sqrt(np.einsum("oti,oti->i", weights, weights))
    gains = np.sqrt(np.maximum(strength / max(strength.max(), 1e-30), 1e-3))
    blocks = np.divide(weights, gains, order="C").reshape(-1, width)
    halves = (np.arange(width)[:, None] // 2 % 2 == [0, 1]).astype(np.float32)
    lengths = np.sqrt([np.einsum("bw,bw,w->b", blocks, blocks, half) for half in halves.T])
    codes, scales = quantize_weights(blocks, lengths.max(0) / NORM)
    starts = (-OFFSET * (codes @ halves)).astype(np.int32).astype(np.int16)
    words = np.hstack([starts.view(np.int32), scales.view(np.int32)[:, None], codes.view(np.int32)])
    return {
        "words": words.reshape(outputs, taps, inputs // width, -1),
        "gains": gains.astype(np.float32),
        "bias": bias.astype(np.float32),
        "sources": np.ascontiguousarray(sources, np.int32),
        "activation": np.array([ACTIVATIONS.index(activation)]),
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
    ) -> None:
        self._tile = Tile.widest(len(words))
        panels = np.moveaxis(words.reshape(-1, self._tile.panel, *words.shape[1:]), 1, -1)
        self._lines = aligned_empty(panels.shape, np.int32)
        self._lines[...] = panels
        self._gains, self._bias, self._sources, self._activation = gains, bias, sources, int(activation[0])
        self._encode, self._multiply = encoder(), multiplier(self._tile)

    def bind(
        self, inputs: list[np.ndarray], outputs: list[np.ndarray], scratch: Callable[[int], np.ndarray]
    ) -> Callable[[], object]:
        """A call that fills the output from the input and any residual. The caller keeps the arrays alive."""
        (values, *residual), (out,) = inputs, outputs
        panels, taps, blocks = self._lines.shape[:3]
        channels, rows = len(self._gains), len(self._sources)
        positions, record_bytes = values.size // channels, channels + 4 * blocks
        records = scratch((positions + 1) * record_bytes)
        padding = records[-record_bytes:]
        # Weights that stay in the cache meet one tile of rows at a time, so results are written in order.
        streamed = self._lines.nbytes > CACHED_BYTES
        tiles = max(16, CACHED_BYTES // (TILE_ROWS * record_bytes)) if streamed else 1
        encode = functools.partial(
            self._encode, *_addresses(values, self._gains, records), positions, blocks, channels // blocks
        )
        multiply = functools.partial(
            self._multiply,
            *_addresses(records, self._sources, self._lines, self._bias),
            *(_addresses(*residual) or [0]),
            *_addresses(out),
            *(rows, tiles, panels, taps, blocks, channels // blocks, self._activation),
        )

        def run() -> None:
            padding.fill(0)
            encode()
            multiply()

        return run


def _addresses(*arrays: np.ndarray) -> list[int]:
    return [array.ctypes.data for array in arrays]
