"""Rounding weights to int8."""

import numpy as np


def quantize_weights(weights: np.ndarray, least: np.ndarray | float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Weights (outputs, inputs, ...) as int8, with a scale for each output that is no less than `least`.

    Without VNNI, x86 adds the products of two adjacent inputs in a saturating int16. The usual cure gives up
    a bit of every weight. It is enough that no two adjacent weights sum past 128, as 255 * 128 fits.
    """
    outputs, inputs = weights.shape[:2]
    flat = weights.reshape(outputs, inputs, -1)
    pairs = 2 * flat if inputs % 2 else flat[:, 0::2] + flat[:, 1::2]
    reach = np.maximum(np.abs(flat).max((1, 2)), np.abs(pairs).max((1, 2)))
    scales = np.maximum(reach / 127, np.maximum(least, 1e-12)).astype(np.float32)
    return np.rint(flat / scales[:, None, None]).astype(np.int8).reshape(weights.shape), scales
