"""Sample tables and evidence for the audit and select, made without a model or a store."""

from functools import partial

import numpy as np
import pyarrow as pa

from shardmill.audit import Evidence
from shardmill.audit.proof import compare_images
from shardmill.images import decode
from shardmill.images.thumbnails import GRAY_SIDE, make_thumbnails
from shardmill.knn import Neighbors
from shardmill.samples import schema
from support.pictures import encoded, picture


def table(count, **columns):
    """A table of kept training samples, each its own image, but for the columns given."""
    plain = {
        "id": schema.sample_ids("test", map(str, range(count))),
        "split": ["train"] * count,
        "status": ["kept"] * count,
        "image": np.arange(count),
        **{name: np.full(count, 64) for name in ("width", "height", "bytes")},
    }
    return schema.conform(schema.conform(pa.table(plain | columns), schema.INGESTED), schema.LISTED)


def nearest(features, asked, among, k, skip_self):
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    distances = np.maximum(0, 1 - unit[asked].astype(np.float64) @ unit[among].T)
    if skip_self:
        np.fill_diagonal(distances, np.inf)
    order = np.argsort(distances, axis=1, kind="stable")[:, : min(k, len(among) - skip_self)]
    return Neighbors(among[order], np.take_along_axis(distances, order, 1))


def evidence(samples, features, thumbnails=None, k=20, files=None):
    features = np.asarray(features, np.float32)
    every = np.arange(len(features))
    image = samples["image"].fill_null(-1).to_numpy()
    train = samples["split"].to_numpy() == "train"
    held_out, trained = (np.unique(image[side & (image >= 0)]) for side in (~train, train))

    def grays(images):
        flat = b"".join(thumbnails[image].gray for image in images)
        return np.frombuffer(flat, np.uint8).reshape(-1, GRAY_SIDE, GRAY_SIDE)

    return Evidence(
        features=features,
        graph=nearest(features, every, every, k, True),
        metric="cosine",
        to_train=nearest(features, held_out, trained, k, False),
        evaluation_images=held_out,
        grays=grays,
        previews=lambda images: (
            thumbnails[image].preview if thumbnails else encoded(picture(0)) for image in images
        ),
        verdicts=partial(compare_images, lambda images: (files[image] for image in images)),
    )


def colour_features(picture):
    """A histogram of colours, which cropping and mirroring hardly move."""
    levels = np.asarray(picture.resize((32, 32))).reshape(-1, 3) // 52
    return np.sqrt(np.bincount(levels @ [25, 5, 1], minlength=125))


def pictured(pictures, k=20, describe=colour_features, **columns):
    """A table and its evidence, from pictures or their files. One that is listed twice is one file."""
    distinct = list({id(picture): picture for picture in pictures}.values())
    place = {id(picture): number for number, picture in enumerate(distinct)}
    image = [place[id(picture)] for picture in pictures]
    files = [one if isinstance(one, bytes) else encoded(one, "PNG", compress_level=1) for one in distinct]
    shown = [decode(one) if isinstance(one, bytes) else one for one in distinct]
    facts = {
        "image": image,
        "width": [shown[number].width for number in image],
        "height": [shown[number].height for number in image],
    }
    samples = table(len(pictures), **facts, **columns)
    features = describe if isinstance(describe, np.ndarray) else list(map(describe, shown))
    return samples, evidence(samples, features, list(map(make_thumbnails, shown)), k, files)
