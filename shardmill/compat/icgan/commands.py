"""The work of `shardmill icgan extract` and `shardmill icgan neighbors`."""

import csv
import dataclasses
import io
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from PIL import Image

from shardmill import embed
from shardmill.compat.icgan.reading import Hdf5File
from shardmill.errors import InputError
from shardmill.formats import icgan_files
from shardmill.formats.icgan_files import FEATURES, Chunking, Names
from shardmill.images import ImageError
from shardmill.knn.graph import label_agreement, self_search
from shardmill.samples.features import FeatureSpec
from shardmill.samples.pixels import locators
from shardmill.store import files
from shardmill.store.locators import read_locators
from shardmill.threads import thread_map


@dataclass(frozen=True)
class Extracted:
    rows: int
    written: list[str]
    # The source and the reason of each image that has no row.
    skipped: list[tuple[str, str]]


@dataclass(frozen=True)
class Searched:
    written: str
    # None without labels.
    agreement: float | None


def extract(
    listing: pa.Table,
    out_path: str,
    names: Names,
    *,
    save_images: bool,
    specs: Mapping[str, FeatureSpec],
    chunking: Chunking,
    batch_size: int,
    threads: int,
    device: str,
    progress: Callable[[int], None],
) -> Extracted:
    """Write the images file, and the features file if there are `specs`, decoding each image once.

    An image that gives no picture has a row in neither file, and is listed in `<stem>_skipped.csv`.
    """
    wanted = {names.images: save_images, names.features: bool(specs)}
    written = {name: files.join(out_path, name) for name in wanted if wanted[name]}
    skipped: list[tuple[str, str]] = []
    with ExitStack() as stack:
        paths = {name: stack.enter_context(files.writing(uri)) for name, uri in written.items()}
        embedders = _embedders(specs, device)
        outputs = {
            name: stack.enter_context(icgan_files.create(path, len(listing), chunking))
            for name, path in paths.items()
        }
        for start in range(0, len(listing), batch_size):
            batch = listing.slice(start, batch_size)
            results = list(thread_map(lambda data: _picture(data, names), _read(batch), max(1, threads)))
            skipped += [
                (source, reason)
                for source, reason in zip(batch["source"].to_pylist(), results, strict=True)
                if isinstance(reason, str)
            ]
            good = [isinstance(result, Image.Image) for result in results]
            pictures = [result for result in results if isinstance(result, Image.Image)]
            if save_images:
                outputs[names.images].add_images(
                    pictures, itertools.compress(batch["label"].to_pylist(), good)
                )
            for key, embedder in embedders.items() if pictures else ():
                outputs[names.features].add_features(key, embedder.embed(map(_lossless, pictures)))
            progress(len(batch))
        if len(skipped) == len(listing):
            source, reason = skipped[0]
            raise InputError(
                f"None of the images can be read (the first is {source}: {reason}); check --data_root."
            )
    _record_skipped(files.join(out_path, f"{names.stem}_skipped.csv"), skipped)
    return Extracted(len(listing) - len(skipped), list(written.values()), skipped)


def neighbors(
    data_root: str, out_path: str, names: Names, k: int, chunking: Chunking, device: str
) -> Searched:
    """Search an existing features file. The images file is needed only for its labels."""
    features = Hdf5File(data_root, names.features, "extract")
    vectors = features.dataset(FEATURES)
    labels = None
    if files.exists(files.join(data_root, names.images)):
        images = Hdf5File(data_root, names.images, "extract")
        images.dataset("labels", len(vectors))
        labels = images.read("labels", slice(None))
    uri = files.join(out_path, names.neighbors(k))
    with files.writing(uri) as path:
        indices, distances = icgan_files.find_neighbors(
            vectors, features.name, k, lambda x, k, metric: self_search(x, k, metric, device), path.parent
        )
        with icgan_files.create(path, len(vectors), chunking) as file:
            file.add_neighbors(indices, distances)
    return Searched(uri, None if labels is None else label_agreement(indices, labels))


def _embedders(specs: Mapping[str, FeatureSpec], device: str) -> dict[str, embed.Embedder]:
    if not specs:
        return {}
    embed.check_device(device)
    resolved = embed.resolve(specs[FEATURES], device)
    # The pictures come cropped and resized already.
    return {
        key: embed.load(dataclasses.replace(spec, preprocessing="whole_via"), resolved, device)
        for key, spec in specs.items()
    }


def _read(batch: pa.Table) -> Iterator[bytes | str]:
    """Each row's bytes, or the reason that it has none."""
    found = read_locators(locators(batch.filter(batch["reason"].is_null())))
    for reason in batch["reason"].to_pylist():
        data = reason or next(found)
        yield f"the file can't be read ({data.strerror})" if isinstance(data, OSError) else data


def _picture(data: bytes | str, names: Names) -> Image.Image | str:
    if isinstance(data, str):
        return data
    try:
        return icgan_files.square(data, names.resolution, crop=names.which_dataset != "coco")
    except ImageError as error:
        return str(error)


def _lossless(picture: Image.Image) -> bytes:
    Image.fromarray(np.asarray(picture)).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def _record_skipped(uri: str, skipped: list[tuple[str, str]]) -> None:
    if skipped:
        with files.writing(uri) as path, path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("source", "reason"), *skipped])
    elif files.exists(uri):
        fs, stale = files.filesystem(uri)
        fs.rm_file(stale)
