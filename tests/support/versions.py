"""Published versions, built straight from the writers."""

import hashlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, ImageOps
from pydantic import TypeAdapter

from shardmill.formats import writer_class
from shardmill.formats.base import Dataset, Rows
from shardmill.formats.icgan_files import checked_unit_rows
from shardmill.knn import search
from shardmill.recipe.outputs import Output
from shardmill.samples import schema
from shardmill.store.keys import key_of, table_key
from shardmill.store.objects import Store, file_sha256
from shardmill.store.tables import to_parquet
from shardmill.store.versions import FORMAT_VERSION, open_version
from support.pictures import encoded, picture

FEATURES_DIM = 8
GENERAL_FORMATS = ["webdataset", "hdf5", "lmdb", "huggingface", "folder"]


def output(format, **options):
    """An output's options. `shard_size` is left out for the one format that has no shards."""
    if format == "folder":
        options.pop("shard_size", None)
    return {"format": format, **options}


def labelled(count, classes=("cat", "dog", "eel"), split="train", size=(64, 48), start=0):
    """Samples for `publish`: distinct JPEGs that take the classes in turn."""
    return [
        {"data": encoded(picture(number, size)), "label": classes[number % len(classes)], "split": split}
        for number in range(start, start + count)
    ]


def sample_id(number):
    """The id that `publish` gives the sample at a position."""
    return schema.sample_ids("test", [str(number)])[0].as_py()


def vector_of(id):
    """The features that `publish` gives a sample."""
    return np.random.default_rng(list(id.encode())).normal(size=FEATURES_DIM).astype(np.float32)


def sample_table(samples):
    """The whole sample table, from dicts that hold an image's `data` and any columns to set."""
    rows = []
    for number, sample in enumerate(samples):
        data = sample["data"]
        with Image.open(io.BytesIO(data)) as image:
            orientation = image.getexif().get(0x0112, 1)
            width, height = (image if orientation == 1 else ImageOps.exif_transpose(image)).size
            facts = {"width": width, "height": height, "format": image.format.lower(), "bytes": len(data)}
        facts |= {"sha256": hashlib.sha256(data).hexdigest(), "plain": orientation == 1, "image": number}
        if sample.get("mask"):
            facts["mask_sha256"] = hashlib.sha256(sample["mask"]).hexdigest()
        listed = {
            "id": sample_id(number),
            "source": f"{number}.jpg",
            "source_name": "test",
            "key": str(number),
        }
        listed |= {"position": number, "split": "train", "status": "kept", "flags": []}
        repeat = int(sample.get("status", "kept") == "kept")
        rows.append(facts | listed | {"orientation": orientation, "repeat": repeat} | sample)
    names = dict.fromkeys(name for row in rows for name in row if name not in ("data", "objects", "mask"))
    table = pa.table({name: [row.get(name) for row in rows] for name in names})
    return schema.conform(
        table, pa.schema([*schema.LISTED, *schema.INGESTED, *schema.AUDITED, *schema.SELECTED])
    )


def publish(store, samples, outputs=({"format": "webdataset"},), *, name="pets", classes=None):
    """Publish `<store>/datasets/<name>/<version>`, move `latest` to it, and return the Version.

    A sample is a dict of `data`, any columns, a `mask` PNG, and `objects` (dicts without `id`).
    """
    table = sample_table(samples)
    ids = table["id"].to_pylist()
    images = dict(zip(ids, samples, strict=True))
    found = [
        {"id": id} | one for id, sample in zip(ids, samples, strict=True) for one in sample.get("objects", [])
    ]
    objects = pa.Table.from_pylist(found, schema.OBJECTS)
    if classes is None:
        classes = sorted({*table["label"].drop_null().to_pylist(), *objects["label"].drop_null().to_pylist()})
    dataset = Dataset(name, list(classes), [], has_objects=bool(found))
    options = [TypeAdapter(Output).validate_python(output) for output in outputs]
    settings = {one.format: one.model_dump(mode="json") for one in options}
    version = key_of(table_key(table), table_key(objects), settings, classes)[:16]
    kept = table.filter(pc.field("status") == "kept")

    store = Store(str(store))
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "samples.parquet").write_bytes(to_parquet(schema.published_table(table)))
        if found:
            (root / "objects.parquet").write_bytes(to_parquet(objects))
        for output in options:
            _write(writer_class(output.format)(output, dataset), kept, objects, images, root / output.format)
        files = {}
        for path in sorted(path for path in root.rglob("*") if path.is_file()):
            inside = path.relative_to(root).as_posix()
            files[inside] = {"sha256": file_sha256(path), "bytes": path.stat().st_size}
            store.write(f"datasets/{name}/{version}/{inside}", path)
    manifest = {"format_version": FORMAT_VERSION, "name": name, "version": version, "previous": None}
    manifest |= {"recipe": {"name": name}, "classes": dataset.classes, "categories": []}
    manifest |= {"counts": _counts(table["status"]), "splits": _counts(kept["split"])}
    manifest |= {"sources": {"test": len(table)}, "outputs": settings, "files": files}
    store.write(f"datasets/{name}/{version}/dataset.json", json.dumps(manifest).encode())
    store.write(f"datasets/{name}/latest", version.encode())
    return open_version(store.uri(f"datasets/{name}/{version}"))


def _write(writer, kept, objects, images, folder):
    folder.mkdir()
    written = []
    for part in writer.plan(kept):
        samples = kept.take(part.rows)
        ids = samples["id"].to_pylist()
        neighbors = None
        if graph := writer.graph(part.details):
            matrix = np.stack([vector_of(id) for id in ids])
            neighbors = search(checked_unit_rows(matrix, graph.name, matrix), graph.k)
        rows = Rows(
            samples=samples,
            objects=objects.filter(pc.is_in(objects["id"], pa.array(ids))),
            images=lambda ids=ids: (images[id]["data"] for id in ids),
            masks=lambda ids=ids: (images[id].get("mask") for id in ids),
            vectors=lambda name, block, ids=ids: np.stack([vector_of(id) for id in ids[block]]),
            neighbors=neighbors,
        )
        written.append(writer.write(json.loads(json.dumps(part.details)), rows, folder))
    writer.finish(written, folder)


def _counts(column):
    return {entry["values"]: entry["counts"] for entry in column.value_counts().to_pylist()}
