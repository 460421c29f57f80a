"""Small seeded sources of each kind, and a short way to list them."""

import io
import json
import pickle
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.recipe.loading import make_recipe
from shardmill.sources import list_recipe
from shardmill.store.locators import Locator, read_locators
from shardmill.store.objects import Store
from support.pictures import encoded, picture


def listed(store, *sources, previous=(), **recipe):
    """The Listing of a recipe with these sources."""
    made = make_recipe({"name": "test", "sources": list(sources), **recipe}, store=str(store))
    return list_recipe(made, Store(made.store), previous_classes=list(previous))


def rows(listing, *columns):
    """One column as a list, or several as a list of tuples."""
    values = [listing.samples[name].to_pylist() for name in columns]
    return values[0] if len(columns) == 1 else list(zip(*values, strict=True))


def contents(listing):
    """The bytes behind each kept sample's locator."""
    kept = [row[1:] for row in rows(listing, "status", "uri", "offset", "length") if row[0] == "kept"]
    return list(read_locators(Locator(*row) for row in kept))


def jpeg(seed, size=(64, 48)):
    return encoded(picture(seed, size))


def write_files(root, members):
    """Write {relative path: bytes or text}, and return the root."""
    for name, content in members.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def tar_bytes(members, compression=""):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=f"w:{compression}") as tar:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return data.getvalue()


def zip_bytes(members, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def cifar_pixels(count, seed=0):
    """Rows of 3,072: the red, green and blue planes."""
    pictures = [np.asarray(picture([seed, row], (32, 32))).transpose(2, 0, 1).ravel() for row in range(count)]
    return np.stack(pictures)


def cifar_batch(labels, seed=0, *, binary=False, coarse=None, protocol=2):
    """The bytes of a CIFAR-10 batch or, with `coarse` labels, of a CIFAR-100 one."""
    pixels = cifar_pixels(len(labels), seed)
    if binary:
        heads = [labels] if coarse is None else [coarse, labels]
        return np.column_stack([*heads, pixels]).astype(np.uint8).tobytes()
    fields = {b"labels": labels} if coarse is None else {b"fine_labels": labels, b"coarse_labels": coarse}
    return pickle.dumps({b"data": pixels, **fields}, protocol)


def coco_document(count=3, first_id=1):
    """Images of 64×48 named by their ids. Each has a dog, every second a cat too. Ids have gaps."""
    images, annotations = [], []
    for number in range(first_id, first_id + count):
        images.append({"id": number, "file_name": f"{number:04d}.jpg", "width": 64, "height": 48})
        for category in (18, 3)[: 2 - number % 2]:
            x, y = 4 + category, 6
            annotations.append(
                {
                    "id": 100 * number + category,
                    "image_id": number,
                    "category_id": category,
                    "bbox": [x, y, 20, 10],
                    "area": 200,
                    "iscrowd": 0,
                    "segmentation": [[x, y, x + 20, y, x + 20, y + 10, x, y + 10]],
                }
            )
    categories = [{"id": 18, "name": "dog", "supercategory": "animal"}, {"id": 3, "name": "cat"}]
    return {"images": images, "annotations": annotations, "categories": categories}


def coco_source(root, document=None, **options):
    """Write a COCO document and its images under `root`, and return the source's options."""
    document = document or coco_document()
    images = {f"images/{image['file_name']}": jpeg(at) for at, image in enumerate(document["images"])}
    write_files(root, images | {"instances.json": json.dumps(document)})
    return {"kind": "coco", "uri": root / "images", "annotations": root / "instances.json", **options}


def karpathy_document(splits=("train", "restval", "val", "test")):
    def sentence(words):
        return {"raw": f"{words.capitalize()}.", "tokens": words.split()}

    images = [
        {
            "filepath": "pictures",
            "filename": f"{number}.jpg",
            "cocoid": 500 + number,
            "imgid": number,
            "split": split,
            "sentences": [sentence(f"a café number {number}"), sentence("some blobs")],
        }
        for number, split in enumerate(splits)
    ]
    return {"images": images}


def karpathy_source(root, document=None):
    document = document or karpathy_document()
    images = {f"pictures/{image['filename']}": jpeg(at) for at, image in enumerate(document["images"])}
    write_files(root, images | {"captions.json": json.dumps(document)})
    return {"kind": "karpathy", "uri": root, "annotations": root / "captions.json"}


def voc_xml(filename, objects, size=(64, 48)):
    """`objects` are (name, (xmin, ymin, xmax, ymax), difficult)."""
    sides = ("xmin", "ymin", "xmax", "ymax")
    boxes = "".join(
        f"  <object><name>{name}</name><difficult>{int(difficult)}</difficult><bndbox>"
        + "".join(f"<{side}>{value}</{side}>" for side, value in zip(sides, box, strict=True))
        + "</bndbox></object>\n"
        for name, box, difficult in objects
    )
    frame = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n  <filename>{filename}</filename>\n  {frame}\n{boxes}</annotation>\n"


def voc_files():
    """The files of a VOC folder with two training images and one for validation."""
    objects = {
        "a": [("dog", (11, 6, 30, 15), False), ("cat", (1, 1, 64, 48), True)],
        "b": [("cat", (5, 5, 9, 9), False)],
        "c": [],
    }
    members = {"ImageSets/Main/train.txt": "a\nc\n", "ImageSets/Main/val.txt": "b\n"}
    for seed, stem in enumerate(objects):
        members[f"JPEGImages/{stem}.jpg"] = jpeg(seed)
        members[f"Annotations/{stem}.xml"] = voc_xml(f"{stem}.jpg", objects[stem])
    return members


def hub_parquet(labels, names, seed=0, **columns):
    """The bytes of a Parquet file with an Image and a ClassLabel column."""
    images = [{"bytes": jpeg([seed, row]), "path": None} for row in range(len(labels))]
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": names}}
    table = pa.table({"image": pa.array(images, kind), "label": labels, **columns})
    data = io.BytesIO()
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), data
    )
    return data.getvalue()
