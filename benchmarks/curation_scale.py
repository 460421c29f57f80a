"""The time and memory of audit and select on a large made-up table, with features mapped from disk."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import common
import numpy as np
import pyarrow as pa
from numpy.lib.format import open_memmap
from PIL import Image

from shardmill.audit import Evidence, audit
from shardmill.images.thumbnails import GRAY_SIDE, make_thumbnails
from shardmill.knn import Neighbors
from shardmill.recipe.curation import Audit, Select
from shardmill.samples import schema
from shardmill.samples.blocks import blocks
from shardmill.select import select

K = 50


def preview(image: int) -> bytes:
    noise = np.random.default_rng(image).integers(256, size=(GRAY_SIDE, GRAY_SIDE, 3), dtype=np.uint8)
    return make_thumbnails(Image.fromarray(noise)).preview


def made_up(folder: Path, rows: int, images: int, classes: int, width: int) -> tuple[pa.Table, Evidence]:
    """Rows beyond the number of images repeat a file. An image's neighbours are others of its class."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((classes, width), np.float32)
    features = open_memmap(folder / "features.npy", "w+", np.float32, (images, width))
    indices = open_memmap(folder / "indices.npy", "w+", np.int64, (images, K))
    distances = open_memmap(folder / "distances.npy", "w+", np.float64, (images, K))
    for part in blocks(images, 1 << 16):
        own = np.arange(part.start, part.stop)
        features[part] = centres[own % classes] + 4 * rng.random((len(own), width), np.float32)
        indices[part] = (own[:, None] + classes * np.arange(1, K + 1)) % images
        distances[part] = np.sort(rng.uniform(0.2, 0.4, (len(own), K)))
    image = np.arange(rows) % images
    label = np.where(
        rng.random(images) < 0.02, rng.integers(classes, size=images), np.arange(images) % classes
    )
    columns = {
        "id": pa.array(np.arange(rows) + 10**17).cast(pa.string()),
        "split": pa.repeat("train", rows),
        "status": pa.repeat("kept", rows),
        "label": pa.array(label[image]).cast(pa.string()),
        "image": image,
        **{name: np.full(rows, 256, np.int32) for name in ("width", "height", "bytes")},
    }
    return schema.conform(schema.conform(pa.table(columns), schema.INGESTED), schema.LISTED), Evidence(
        features=features,
        graph=Neighbors(indices, distances),
        metric="cosine",
        to_train=Neighbors(indices[:0], distances[:0]),
        evaluation_images=np.empty(0, np.int64),
        grays=lambda some: rng.integers(256, size=(len(some), GRAY_SIDE, GRAY_SIDE), dtype=np.uint8),
        previews=lambda some: (preview(image) for image in some),
    )


def main() -> None:
    parser = common.parser(__doc__, data=False)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--images", type=int, help="distinct images; by default 95%% of the rows")
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--width", type=int, default=384)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        images = given.images or given.rows * 19 // 20
        samples, evidence = made_up(Path(folder), given.rows, images, given.classes, given.width)
        figures = []
        tracemalloc.start()
        for stage in ("audit", "select"):
            tracemalloc.reset_peak()
            start = time.perf_counter()
            if stage == "audit":
                samples = audit(samples, evidence, Audit()).samples
            else:
                select(samples, evidence.features, evidence.graph, [], Select(fraction=0.1))
            peaks = tracemalloc.get_traced_memory()[1], pa.default_memory_pool().max_memory()
            figures.append((stage, time.perf_counter() - start, *(peak / 2**30 for peak in peaks)))
        del evidence
    title = f"{given.rows:,} samples, {images:,} images, {given.classes:,} classes"
    common.show(title, ["stage", "seconds", "NumPy's peak, GiB", "Arrow's peak with the table, GiB"], figures)


if __name__ == "__main__":
    main()
