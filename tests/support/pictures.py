"""Small seeded pictures, and folders of them."""

import io

import numpy as np
from PIL import Image


def picture(seed, size=(64, 48), tint=None):
    """Smooth blobs, unlike those of any other seed. Pictures of one tint look like one class."""
    rng = np.random.default_rng(seed)
    pixels = rng.uniform(0, 255, (9, 12, 3))
    if tint is not None:
        pixels = 0.55 * pixels + 0.45 * np.asarray(tint)
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def encoded(image, format="JPEG", **options):
    data = io.BytesIO()
    image.save(data, format, **options)
    return data.getvalue()


TINTS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (0, 255, 255)]


def image_folder(root, counts, seed=0):
    """Write `counts[name]` JPEGs into each sub-folder `name` of `root`, and return the root."""
    for place, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            image = picture([seed, place, number], tint=TINTS[place % len(TINTS)])
            image.save(root / name / f"{number:03d}.jpg", quality=90)
    return root
