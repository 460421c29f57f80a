"""What the general formats share: the plan, a stream of samples to store, the index and `_info.json`."""

import functools
import hashlib
import io
import json
import mmap
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import deflate
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import ShardmillError
from shardmill.formats.base import Part, Rows, Writer
from shardmill.formats.index import FEATURES_PLACE, INDEX, MASK_PLACE, PLACES, Place, read_index, read_places
from shardmill.formats.names import safe_names
from shardmill.formats.pictures import EXTENSIONS, stored_images, stored_masks, stored_objects, stored_shapes
from shardmill.formats.records import published_layout, record_layout, records, to_json
from shardmill.formats.removal import Removal
from shardmill.formats.sharding import cut_shards
from shardmill.images import probe
from shardmill.recipe.outputs import ImageOutput
from shardmill.samples import codes
from shardmill.samples.features import FeatureSpec
from shardmill.samples.objects import objects_of
from shardmill.samples.schema import with_columns
from shardmill.store.tables import to_parquet

OptionsT = TypeVar("OptionsT", bound=ImageOutput)

# Where an image is, then its features and its mask, where the output has them.
Places = tuple[Place | None, ...]
MASK_MEMBER = "mask.png"

_FEATURES = "features"
_SHARD_CRC32 = "shard_crc32"
_VECTORS_AT_ONCE = 4096
_UNSHARDED_PART_BYTES = 256_000_000


class Sample(NamedTuple):
    """`key` is the id, with a suffix on the further copies of an oversampled image."""

    key: str
    image: bytes
    label: int
    record: dict[str, Any]
    vector: np.ndarray | None
    mask: bytes | None = None

    def members(self, details: dict[str, Any]) -> dict[str, bytes]:
        """The sample as WebDataset's files, by extension. The image is first."""
        members = {details["extension"]: self.image}
        if details["layout"]["labelled"]:
            members["cls"] = str(self.label).encode()
        members["json"] = to_json(self.record).encode()
        if "captions" in self.record:
            members["txt"] = self.record["captions"][0].encode()
        if self.mask is not None:
            members[MASK_MEMBER] = self.mask
        if self.vector is not None:
            members["npy"] = _npy_header(len(self.vector)) + self.vector.tobytes()
        return members


@functools.cache
def _npy_header(length: int) -> bytes:
    np.save(npy := io.BytesIO(), np.zeros(length, "<f4"))
    return npy.getvalue()[: -4 * length]


class GeneralWriter(Writer[OptionsT]):
    """A format for any dataset. A subclass says only how one shard is stored."""

    version = 2
    suffix: str
    # What a sample adds to a shard beside its image.
    overhead = 256
    # Whether each shard names all the classes, and not only those of its samples.
    lists_classes = False

    @staticmethod
    def features(options: OptionsT, main: FeatureSpec) -> Mapping[str, FeatureSpec]:
        return {_FEATURES: main} if options.features else {}

    def store(
        self, details: dict[str, Any], rows: Rows, samples: Iterator[Sample], path: Path
    ) -> list[Places]:
        """Write the shard at `path`, and say where each sample went."""
        raise NotImplementedError

    def plan(self, samples: pa.Table, earlier: pa.Table | None = None) -> list[Part]:
        """Samples stay in the shards that an `earlier` index has them in."""
        if not len(samples):
            return []
        shapes = stored_shapes(samples, self.options)
        formats = shapes["format"].unique().to_pylist()
        shared = {
            "extension": EXTENSIONS.get(formats[0], "jpg") if len(formats) == 1 else "jpg",
            "layout": record_layout(samples, self.dataset.has_objects),
        }
        size = getattr(self.options, "shard_size", _UNSHARDED_PART_BYTES)
        shards = list(cut_shards(samples, shapes["bytes"].to_numpy() + self.overhead, size, earlier))
        stems = safe_names((split for split, *_ in shards), words_only=True)
        labelled = _labelled_splits(samples)
        parts = []
        for split, number, rows, copies in shards:
            name = f"{stems[split]}-{number:06d}"
            own = {"name": name, "stem": stems[split], "copies": copies.tolist() if copies.any() else None}
            parts.append(Part(name, rows, shared | own | {"split_labelled": split in labelled}))
        return parts

    def dataset_facts(self, samples: pa.Table, objects: pa.Table) -> Any:
        own = {label for table in (samples, objects) for label in table["label"].unique().to_pylist()}
        classes = [pair for pair in enumerate(self.dataset.classes) if self.lists_classes or pair[1] in own]
        return [classes, bool(self.dataset.categories)]

    def write(self, details: dict[str, Any], rows: Rows, folder: Path) -> pa.Table:
        ids = rows.samples["id"].to_pylist()
        copies = details["copies"] or [0] * len(ids)
        keys = [f"{id}-{copy}" if copy else id for id, copy in zip(ids, copies, strict=True)]
        labels = codes.places(rows.samples["label"], self.dataset.classes)
        shapes = stored_shapes(rows.samples, self.options)
        if rows.converted:
            shapes = with_columns(shapes, {"format": rows.samples["format"]})
        objects = stored_objects(rows, self.options)
        fields = zip(
            keys,
            stored_images(rows, self.options),
            labels.tolist(),
            records(details["layout"], rows.samples, shapes, objects),
            self._vectors(rows),
            stored_masks(rows, self.options) if details["layout"]["masks"] else [None] * len(ids),
            strict=True,
        )
        shard = details["name"] + self.suffix
        places = self.store(details, rows, map(Sample._make, fields), folder / shard)

        columns = {"key": keys, "id": ids, "split": rows.samples["split"], "label": labels}
        columns |= {"width": shapes["width"], "height": shapes["height"], "shard": [shard] * len(ids)}
        for schema, found in zip(PLACES, zip(*places, strict=True), strict=False):
            if found[0] is not None:
                for field, values in zip(schema, zip(*found, strict=True), strict=True):
                    columns[field.name] = pa.array(values, field.type)
        # A format without a suffix has only loose files.
        with mapped(folder / shard) if self.suffix else nullcontext(b"") as whole:
            columns[_SHARD_CRC32] = pa.repeat(deflate.crc32(whole), len(ids))
        return pa.table(columns)

    def finish(self, written: list[pa.Table], folder: Path) -> None:
        splits: dict[str, dict[str, Any]] = {}
        for part in written:
            name = part["split"][0].as_py()
            split = splits.setdefault(
                name, {"name": name, "num_samples": 0, "filenames": [], "shard_lengths": []}
            )
            split["num_samples"] += len(part)
            split["filenames"].append(part["shard"][0].as_py())
            split["shard_lengths"].append(len(part))
        info = {"name": self.dataset.name, "classes": self.dataset.classes, "splits": splits}
        checksums = [part[_SHARD_CRC32][0].as_py() for part in written]
        info["fingerprint"] = hashlib.sha256(to_json([info, checksums]).encode()).hexdigest()[:16]
        self.describe(info, folder)
        if written:
            (folder / INDEX).write_bytes(to_parquet(pa.concat_tables(written).drop_columns(_SHARD_CRC32)))

    def remove(self, removal: Removal) -> set[str]:
        """Only the shards that lose a sample are written again, unless the records' fields change too."""
        index, left = read_index(removal.version, removal.format), removal.samples.filter(~removal.gone)
        before, after = (
            (published_layout(samples, self.dataset.has_objects), _labelled_splits(samples))
            for samples in (removal.samples, left)
        )
        rows_left = codes.places(index["id"], left["id"])
        numbers, shards = codes.encode(index["shard"])
        entries, dropped, written = removal.version.files, set(), []
        for shard, members in zip(shards.to_pylist(), codes.members(numbers, len(shards)), strict=True):
            old, rows = index.take(members), rows_left[members]
            if before == after and (rows >= 0).all():
                # Any checksum of the shard serves the fingerprint.
                checksum = int(entries[f"{removal.format}/{shard}"]["sha256"][:8], 16) if self.suffix else 0
                written.append(old.append_column(_SHARD_CRC32, pa.repeat(checksum, len(old))))
                continue
            dropped.add(shard)
            for column in {place.names[0] for place in PLACES}.intersection(old.column_names):
                dropped.update(old[column].unique().to_pylist())
            if (rows >= 0).any():
                written.append(
                    self._rewrite(removal, old.filter(rows >= 0), left.take(rows[rows >= 0]), *after)
                )
        with removal.writing() as folder:
            self.finish(written, folder)
        return dropped

    def _rewrite(
        self, removal: Removal, index: pa.Table, samples: pa.Table, layout: dict[str, Any], labelled: set[str]
    ) -> pa.Table:
        """Write a shard again with these rows of its index, from the bytes that it stored."""
        read = functools.partial(read_places, removal.version, removal.format)
        images = list(read(index))
        facts = {
            "format": [probe(image).format for image in images],
            "bytes": list(map(len, images)),
            "plain": [True] * len(images),
        }

        def vectors(_: str, block: slice) -> np.ndarray:
            return np.stack([np.frombuffer(data, "<f4") for data in read(index[block], FEATURES_PLACE)])

        objects = objects_of(removal.objects, samples)
        masks = functools.partial(read, index, MASK_PLACE)
        rows = Rows(with_columns(samples, facts), objects, images.__iter__, vectors, None, True, masks)
        first = index.slice(0, 1).to_pylist()[0]
        name = first["shard"].removesuffix(self.suffix)
        details = {
            "name": name,
            "stem": name.rpartition("-")[0],
            "copies": [int(key.partition("-")[2] or 0) for key in index["key"].to_pylist()],
            "extension": self._extension_in(removal, first["shard"], first["key"]),
            "layout": layout,
            "split_labelled": first["split"] in labelled,
        }
        with removal.writing() as folder:
            return self.write(details, rows, folder)

    def _extension_in(self, removal: Removal, shard: str, key: str) -> str:
        """The extension that all the output's images share, where a shard names its members."""
        if not self.suffix:
            return "jpg"
        with removal.file(shard) as path, mapped(path) as whole:
            named = (name for name in EXTENSIONS.values() if whole.find(f"{key}.{name}".encode()) >= 0)
            return next(named, "jpg")

    def describe(self, info: dict[str, Any], folder: Path) -> None:
        """Write `_info.json`, which timm reads."""
        (folder / "_info.json").write_bytes(json.dumps(info, indent=1).encode())

    def _vectors(self, rows: Rows) -> Iterator[np.ndarray | None]:
        count = len(rows.samples)
        if not self.options.features:
            yield from [None] * count
            return
        for start in range(0, count, _VECTORS_AT_ONCE):
            block = slice(start, min(start + _VECTORS_AT_ONCE, count))
            yield from np.ascontiguousarray(rows.vectors(_FEATURES, block), "<f4")


def _labelled_splits(samples: pa.Table) -> set[str]:
    return set(pc.unique(samples["split"].filter(samples["label"].is_valid())).to_pylist())


@contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
        yield whole


def write_mask_file(sample: Sample, folder: Path, stem: str) -> Place | None:
    """For a format of loose files: `masks/<split>/<key>.png`, where no reader takes it for an image."""
    if sample.mask is None:
        return None
    name = f"masks/{posixpath.basename(stem)}/{sample.key}.png"
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(sample.mask)
    return Place.of(sample.mask, name, 0)


def place_in(whole: mmap.mmap, data: bytes, file: str, start: int) -> Place:
    """Where another library put `data`, given a point shortly before it."""
    # Looking for the whole of a long value would cost more in preparation than in searching.
    while (offset := whole.find(data[:64], start)) >= 0:
        if whole[offset : offset + len(data)] == data:
            return Place.of(data, file, offset)
        start = offset + 1
    raise ShardmillError(f"{file} does not hold a sample in one piece, so it can't be indexed.")


def write_dataset_card(info: dict[str, Any], folder: Path) -> None:
    """The README.md from which `datasets.load_dataset(folder)` learns the splits, whatever their names."""
    stems = [split["filenames"][0].rsplit("-", 1)[0] for split in info["splits"].values()]
    # `datasets` keys its cache on this config. Without the fingerprint it would serve another version's rows.
    description = f'  description: "{info["fingerprint"]}"'
    lines = ["---", "configs:", "- config_name: default", description, "  data_files:"]
    for stem in stems:
        lines += [f'  - split: "{stem}"', f'    path: "{stem}-*"']
    lines += [
        "---",
        f"# {info['name']}",
        "",
        "Written by shardmill. `_info.json` lists the classes and shards.",
        "",
    ]
    (folder / "README.md").write_bytes("\n".join(lines).encode())
