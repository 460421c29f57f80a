"""Pictures whose colours say what their masks hold."""

import io

import numpy as np
from PIL import Image

COLORS = np.array([(30, 30, 30), (220, 40, 40), (40, 60, 220)], np.uint8)


def scene(seed, size=(64, 48)):
    """A noisy picture with a red and a blue rectangle, and its mask of 0, 1 and 2."""
    random, mask = np.random.default_rng(seed), np.zeros(size[::-1], np.uint8)
    for value in (1, 2):
        left, top = random.integers(0, np.array(size) // 2)
        mask[top : top + size[1] // 3, left : left + size[0] // 3] = value
    return COLORS[mask] + random.integers(0, 20, (*mask.shape, 3), np.uint8), mask


def classes_shown(pixels):
    """The mask that CHW pixels of a scene show."""
    return np.abs(np.moveaxis(np.asarray(pixels, int), 0, -1)[..., None, :] - COLORS).sum(-1).argmin(-1)


def file_of(values, format="PNG", **options):
    image = values if isinstance(values, Image.Image) else Image.fromarray(values)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def values_of(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def scenes(count, split="train", start=0):
    """Samples for `versions.publish`."""
    pairs = map(scene, range(start, start + count))
    return [{"data": file_of(pixels), "mask": file_of(mask), "split": split} for pixels, mask in pairs]
