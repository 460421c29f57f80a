"""Pictures, their copies and their look-alikes, and what the audit says of them."""

import numpy as np
from PIL import Image, ImageDraw

from shardmill.audit import audit
from shardmill.recipe.audit import Audit
from support.curation import pictured
from support.pictures import encoded, picture

SIZE = (160, 120)
PHOTOS = [picture(seed, SIZE) for seed in range(14)]
PHOTO, STRANGERS = PHOTOS[0], PHOTOS[1:]


def reencoded(image, quality=25):
    return encoded(image, quality=quality)


def watermarked(image):
    marked = image.copy()
    ImageDraw.Draw(marked).text((8, 96), "(c) stock", "white", font_size=16)
    return marked


def smaller(image):
    return image.resize((80, 60))


def shot(image, seed, noise=3, quality=92):
    """The file of one more shot of an unchanging scene."""
    rng = np.random.default_rng(seed)
    levels = np.asarray(image) * rng.uniform(0.97, 1.03) + rng.normal(0, noise, (*image.size[::-1], 1))
    return encoded(Image.fromarray(levels.clip(0, 255).astype(np.uint8)), quality=quality)


def audited(pictures, options=None, *, like=None, k=20, carved=(), objects=None, **columns):
    """The audit's rows. `like` numbers the pictures, and gives those of one number nearly one vector."""
    settings = {}
    if like is not None:
        numbers = {id(image): same for image, same in zip(pictures, like, strict=True)}.values()
        features = np.array([np.random.default_rng(number).normal(size=32) for number in numbers])
        settings["describe"] = features + np.random.default_rng(1).normal(0, 0.1, features.shape)
    options = Audit(**{"labels": "ignore", "outliers": "ignore", **(options or {})})
    return audit(
        *pictured(pictures, k, **settings, **columns), options, carved=carved, objects=objects
    ).samples.to_pylist()


def statuses(rows):
    return [row["status"] for row in rows]
