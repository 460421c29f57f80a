"""Every kind of source through the whole flow, and out again through the stock readers."""

import json
import shutil
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import webdataset
from lmdbdict import lmdbdict
from PIL import Image

from shardmill import flows
from shardmill.loaders import ShardDataset
from shardmill.store import files
from shardmill.store.versions import open_version
from support.pictures import encoded, image_folder
from support.runs import NO_AUDIT, computed
from support.sources import (
    cifar_batch,
    coco_document,
    coco_source,
    hub_parquet,
    jpeg,
    karpathy_source,
    tar_bytes,
    voc_files,
    write_files,
    zip_bytes,
)
from support.web import serving

FORMATS = ("webdataset", "hdf5", "lmdb", "huggingface", "folder")


def run(store, sources, name="mixed", **keys):
    return flows.run({"name": name, "sources": sources, "audit": NO_AUDIT, **keys}, store=store)


def tar_samples(result):
    tars = sorted(map(str, Path(result.uri, "webdataset").glob("*.tar")))
    return list(webdataset.WebDataset(tars, shardshuffle=False).decode("pil"))


def every_kind(root, bucket, site):
    site.pages = {
        "/w_1,h_2/a.jpg": jpeg(10),
        "/owls.zip": zip_bytes({"owls/owl/1.jpg": jpeg(11), "__MACOSX/owls/._1.jpg": "x"}),
    }
    fs, path = files.filesystem(bucket)
    fs.pipe(f"{path}/img/a b.jpg", jpeg(12))
    urls = f"URL,Label,Split\n{site.url('/w_1,h_2/a.jpg')},NA,Validation\n{site.url('/gone.jpg')},NA,train\n"
    members = {
        "urls.csv": urls.encode("utf-16"),
        "shop.csv": "Export\r\nImage_Key;Category;SKU;price\r\na b.jpg;007;s1;1,50\r\n;Total;;1,50\r\n",
        "cifar/test_batch": cifar_batch([3]),
        "hub/train.parquet": hub_parquet([1, -1], ["zebra", "dog"]),
        "voc.zip": zip_bytes(voc_files()),
        "tars/0.tar": tar_bytes({"0.jpg": jpeg(13), "0.txt": "blobs"}),
    }
    write_files(root, members)
    columns = {"path": "image_key", "label": "category", "group": "sku"}
    return [
        {"kind": "cifar", "uri": root / "cifar"},
        {"kind": "table", "uri": root / "urls.csv"},
        {
            "kind": "table",
            "name": "s3",
            "uri": root / "shop.csv",
            "root": f"{bucket}/img",
            "columns": columns,
        },
        {"kind": "folder", "uri": site.url("/owls.zip")},
        {"kind": "huggingface", "uri": root / "hub"},
        {"kind": "voc", "uri": root / "voc.zip"},
        {"kind": "webdataset", "uri": root / "tars"},
        coco_source(root / "coco", coco_document(1)),
        karpathy_source(root / "karpathy"),
    ]


def test_every_kind_reaches_every_output_with_one_class_list(tmp_path, store, bucket):
    with serving() as site:
        sources = every_kind(tmp_path, bucket, site)
        outputs = [{"format": name} for name in FORMATS]
        result = run(store, sources, download={"allow_private": True}, outputs=outputs)
    assert result.counts == {"kept": 15, "failed": 2}
    assert result.splits == {"train": 10, "val": 3, "test": 2}
    version = open_version(result.uri)
    assert version.classes[3] == "cat" and version.classes[10:] == ["zebra", "007", "NA", "owl"]

    kept = [row for row in version.table().to_pylist() if row["status"] == "kept"]
    labels = {row["id"]: version.classes.index(row["label"]) if row["label"] else -1 for row in kept}
    assert Counter(labels.values()) == {-1: 8, 3: 2, 5: 2, 11: 1, 12: 1, 13: 1}
    samples = tar_samples(result)
    assert {sample["__key__"]: sample["cls"] for sample in samples} == labels
    assert [sample["json"]["price"] for sample in samples if sample["json"]["group"] == "s1"] == ["1,50"]
    train = {row["id"]: labels[row["id"]] for row in kept if row["split"] == "train"}
    with h5py.File(f"{result.uri}/hdf5/train-000000.h5") as shard:
        assert dict(zip(shard["ids"].asstr(), shard["labels"], strict=True)) == train
    database = lmdbdict(f"{result.uri}/lmdb/train-000000.lmdb")
    assert {key: int(database[f"{key}.cls"]) for key in train} == train
    for name in FORMATS:
        dataset = ShardDataset(result.uri, "train", format=name)
        assert {dataset[at]["id"]: dataset[at]["label"] for at in range(len(dataset))} == train


def test_a_box_stays_on_its_object_through_a_rotation_a_resize_and_a_second_dataset(tmp_path, store):
    source = coco_source(tmp_path, coco_document(1))
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[6:16, 22:42] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    write_files(tmp_path, {"images/0001.jpg": encoded(Image.fromarray(pixels), exif=exif)})
    first = run(store, [source])
    again = [{"kind": "webdataset", "uri": first.uri}]
    second = run(store, again, name="small", outputs=[{"format": "webdataset", "resize": 24}])
    for result, size in ((first, (48, 64)), (second, (24, 32))):
        (sample,) = tar_samples(result)
        ((x, y, width, height),) = [found["bbox"] for found in json.loads(sample["json"]["objects"])]
        assert sample["jpg"].size == size
        bright = sample["jpg"].convert("L").point(lambda level: level > 127)
        assert bright.getbbox() == (x, y, x + width, y + height)


def test_a_growing_folder_keeps_its_ids_splits_and_class_numbers(tmp_path, store):
    photos = image_folder(tmp_path / "photos", {"cat": 6, "dog": 6})
    sources, keys = [{"kind": "folder", "uri": photos}], {"splits": {"val": 0.4}}
    before = {sample["__key__"]: sample for sample in tar_samples(run(store, sources, **keys))}
    write_files(photos, {"ant/1.jpg": jpeg(1), "cat/000.jpg": jpeg(2)})
    (photos / "dog/000.jpg").unlink()
    result = run(store, sources, **keys, max_shrink=0.5)
    assert computed(result)["ingest"] == 2
    assert open_version(result.uri).classes == ["cat", "dog", "ant"]
    stayed = [sample for sample in tar_samples(result) if sample["__key__"] in before]
    assert len(stayed) == 11 and all(
        (sample["cls"], sample["json"])
        == (before[sample["__key__"]]["cls"], before[sample["__key__"]]["json"])
        for sample in stayed
    )
    moved = [{"kind": "folder", "uri": shutil.move(photos, tmp_path / "elsewhere")}]
    assert run(store, moved, **keys).version == result.version
