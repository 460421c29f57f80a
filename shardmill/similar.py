"""The samples of a published version that are nearest to one of them, or to any picture."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
from PIL import Image

from shardmill.errors import DamagedError, InputError
from shardmill.formats import read_kept
from shardmill.images import ImageError, decode
from shardmill.knn import search
from shardmill.knn.files import open_features
from shardmill.report.columns import pick
from shardmill.report.sheets import Tile, contact_sheet
from shardmill.samples.codes import equals, numbers
from shardmill.samples.features import FeatureSpec
from shardmill.samples.schema import AVOID
from shardmill.store import files
from shardmill.store.locators import Locator, read_locators
from shardmill.store.versions import NEIGHBORS, Version

_FIELDS = ["id", "source", "split", "label", "labels", "status", "sha256"]
_SHEET_COLUMNS = 6
_SHEET_SIDE = 192


@dataclass(frozen=True)
class Similar:
    """The query is a `sample` or a file's bytes. `matches` are samples with a `distance`, nearest first."""

    sample: dict[str, Any] | None
    image: bytes | None
    metric: str
    matches: list[dict[str, Any]]


def find_similar(version: Version, query: str, count: int) -> Similar:
    """`query` is a sample's id, or the location of an image. Samples that were not kept match too."""
    if count < 1:
        raise InputError(f"The count is {count}; ask for at least 1 match.")
    if NEIGHBORS not in version.files:
        raise InputError(f"{version.uri} has no features; name `embed` in its recipe and run it again.")
    samples = version.table(columns=[*_FIELDS, "image"])
    images = numbers(samples["image"])
    itself = equals(samples["id"], query) if query.isascii() else np.zeros(len(samples), bool)
    data = None if itself.any() else _read_query(version, query)
    same = itself if data is None else equals(samples["sha256"], hashlib.sha256(data).hexdigest())
    image = int(images[same].max(initial=-1))
    if data is None and image < 0:
        raise InputError(f"The sample {query} could not be read, so it has no features; name another.")
    rows = np.flatnonzero((images >= 0) & ~itself & ~equals(samples["split"], AVOID))

    uri = version.file_uri(NEIGHBORS)
    try:
        with files.local_copy(uri) as path, h5py.File(path, "r") as file:
            metric = str(file.attrs["metric"])
            distances = _stored_distances(file, image)
            if np.isfinite(distances[images[rows]]).sum() < min(count, len(rows)):
                features = open_features(path, "features")
                vector = features[image] if data is None or image >= 0 else _embedded(data, file)
                unwanted = len(features) - int(np.count_nonzero(np.bincount(images[rows])))
                k = min(count + unwanted, len(features))
                found = search(features, k=k, queries=np.asarray(vector)[None], metric=metric)
                distances[found.indices[0]] = found.distances[0]
    except (OSError, KeyError) as error:
        raise DamagedError(uri, f"can't be read ({error}); run the recipe again to rebuild it.") from error

    rows = rows[np.isfinite(distances[images[rows]])]
    rows = rows[np.argsort(distances[images[rows]], kind="stable")[:count]]
    matches = [
        match | {"distance": float(distance)}
        for match, distance in zip(_described(samples, rows), distances[images[rows]], strict=True)
    ]
    sample = _described(samples, np.flatnonzero(itself))[0] if data is None else None
    return Similar(sample, data, metric, matches)


def write_sheet(version: Version, found: Similar, path: Path) -> int:
    """Draw the query and its matches, and return how many of their pictures could not be found.

    A kept sample's picture comes from an output. Any other comes from its source, if still there.
    """
    samples = [found.sample, *found.matches] if found.sample else found.matches
    stored = _stored_images(version, [sample["id"] for sample in samples if sample["status"] == "kept"])
    tiles = [] if found.image is None else [Tile(_picture(found.image), ["query"])]
    for sample in samples:
        data = stored.get(sample["id"]) or _from_source(sample)
        heading = "query" if sample is found.sample else f"{sample['distance']:.3f}"
        lines = [f"{heading}, {sample['split']}, {sample['status']}", sample["label"] or "", sample["source"]]
        tiles.append(Tile(_picture(data) if data else None, lines))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        contact_sheet(tiles, columns=_SHEET_COLUMNS, side=_SHEET_SIDE).save(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} can't be written ({error}); name a .jpg or .png file.") from error
    return sum(tile.picture is None for tile in tiles)


def _read_query(version: Version, query: str) -> bytes:
    try:
        data = files.read_bytes(files.absolute(query))
        _picture(data)
    except OSError as error:
        problem = f"{query} is neither an image file nor the id of a sample of {version.name}"
        raise InputError(files.redact(f"{problem}; samples.parquet lists the ids.")) from error
    except ImageError as error:
        raise InputError(files.redact(f"{query} gives no picture ({error}); name another image.")) from error
    return data


def _stored_distances(file: h5py.File, image: int) -> np.ndarray:
    """The distance to each image, as far as the stored graph knows it, and otherwise infinity."""
    distances = np.full(len(file["features"]), np.inf)
    if image >= 0:
        distances[file["indices"][image]] = file["distances"][image]
        distances[image] = 0
    return distances


def _embedded(data: bytes, file: h5py.File) -> np.ndarray:
    from shardmill import embed

    if "spec" not in file.attrs:
        raise InputError(
            "This dataset has your own vectors, so no model can embed a new image; search by a sample's id."
        )
    resolved = embed.Resolved(**json.loads(file.attrs["resolved"]))
    if not embed.can_run(resolved, "auto"):
        # Every precision stays close to fp32, which is close enough for a search.
        resolved = replace(resolved, precision="fp32")
    return embed.load(FeatureSpec(**json.loads(file.attrs["spec"])), resolved, "auto").embed([data])[0]


def _stored_images(version: Version, ids: list[str]) -> dict[str, bytes]:
    try:
        return dict(zip(ids, read_kept(version, ids), strict=True))
    except InputError:  # no output has an index, so the sources must serve
        return {}


def _described(samples: pa.Table, rows: np.ndarray) -> list[dict[str, Any]]:
    described = pick(samples.select(_FIELDS), rows).to_pylist()
    for sample in described:
        several = ", ".join(sample.pop("labels") or [])
        sample["label"] = sample["label"] or several or None
    return described


def _from_source(sample: dict[str, Any]) -> bytes | None:
    # Only ingest may download, since it alone checks where a listed URL leads.
    if not (files.is_local(sample["source"]) or sample["source"].startswith("s3://")):
        return None
    (data,) = read_locators([Locator(sample["source"])])
    return data if isinstance(data, bytes) and hashlib.sha256(data).hexdigest() == sample["sha256"] else None


def _picture(data: bytes) -> Image.Image:
    picture = decode(data, at_least=(_SHEET_SIDE, _SHEET_SIDE))
    picture.thumbnail((_SHEET_SIDE, _SHEET_SIDE))
    return picture
