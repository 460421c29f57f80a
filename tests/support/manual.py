"""The user's data and names that the manual's examples take for granted, made up and small."""

import os
import shutil
import tarfile
from types import SimpleNamespace

import h5py
import numpy as np
import pyarrow.parquet as pq

from shardmill import flows
from shardmill.recipe.research_outputs import ICGAN_MODEL
from shardmill.recipe.stages import DEFAULT_MODEL
from shardmill.store import tombstones
from shardmill.store.objects import Store
from support.detection import coco_folder
from support.docs import ROOT
from support.models import tiny_model
from support.pictures import image_folder, picture
from support.runs import NO_AUDIT, write_recipe
from support.sources import cifar_batch, karpathy_source, voc_files, write_files


def make_up(folder):
    """Fill `folder`, which is the working directory."""
    # A folder with a hub model's name stands in for it.
    for model in (DEFAULT_MODEL, ICGAN_MODEL):
        tiny_model(model)
    image_folder(folder / "photos", {"cat": 14, "dog": 12})
    picture(99).save("new-photo.jpg")
    recipe = {"name": "flowers", "sources": [{"kind": "folder", "uri": "photos"}]}
    write_recipe(folder / "recipe.yaml", recipe | {"outputs": [{"format": "webdataset"}]})
    outputs = [{"format": name} for name in ("webdataset", "hdf5", "lmdb", "huggingface", "folder")]
    built = flows.run(recipe | {"name": "photos", "outputs": outputs})
    os.symlink("shardmill-store", "store")
    tombstones.add(Store(str(folder / "store")), tombstones.Tombstones.of(["0" * 64]))
    version = os.path.relpath(built.uri)
    id = pq.read_table(f"{version}/samples.parquet")["id"][0].as_py()

    vectors = np.random.default_rng(0).normal(size=(60, 8))
    np.save("features.npy", vectors)
    np.save("test.npy", vectors[:5])
    with h5py.File("train.h5", "w") as file:
        file["feats"] = vectors
    _research_data(folder)
    with tarfile.open(ROOT / "tests/release/format-1.tar.xz") as archive:
        archive.extractall("released", filter="data")

    swaps = {
        "s3://bucket/store/datasets/flowers": version,
        "shardmill-store/datasets/flowers": version,
        "s3://data/coco/train2017": "train2017",
        " /data/photos": " exported",
        "0123456789abcdef": built.version,
        "SAMPLE_ID": id,
        '"cuda"': '"cpu"',
        "range(10)": "range(2)",
        "range(loader.epoch, 10)": "range(loader.epoch, 2)",
        "range(90)": "range(1)",
        "valid_size=10000": "valid_size=2, n_worker=0",
        '{"INPUT": ': '{"SOLVER": {"MAX_ITER": 1, "IMS_PER_BATCH": 2}, "INPUT": ',
        # The example only registers its loader.
        "), size // 2\n": "), size // 2\nnext(iter(both(cfg, True, False, 0, None, None)[0]))\n",
    }
    stores = [folder / "store", folder / "released/store"]
    return SimpleNamespace(
        folder=folder, version=version, id=id, swaps=swaps, stages=built.stages, stores=stores, names={}
    )


def _research_data(folder):
    for split in ("train", "val"):
        image_folder(folder / "data" / split, {"cat": 3, "dog": 3})
    whole, few = (cifar_batch(list(range(10)) * count) for count in (100, 1))
    batches = {f"data_batch_{number}": few for number in range(2, 6)} | {
        "data_batch_1": whole,
        "test_batch": whole,
    }
    write_files(folder / "data/cifar-10-batches-py", batches)

    images, annotations = coco_folder(folder / "coco", {1: (64, 48), 2: (64, 48)})
    images.rename("train2017")
    annotations.rename("instances_train2017.json")
    write_files(folder / "VOC2012", voc_files())

    output = {"format": "captioning", "model": ICGAN_MODEL, "att_size": 2, "features": "lmdb"}
    recipe = {"name": "cocotalk", "sources": [karpathy_source(folder / "captions")], "outputs": [output]}
    shutil.copytree(f"{flows.run(recipe | {'audit': NO_AUDIT}).uri}/captioning", "data", dirs_exist_ok=True)


def given_names(page, made_up):
    """What a page's prose introduces, and its Python blocks use without defining."""
    import torch
    from torchvision.transforms import Compose, Resize, ToTensor

    if page == "loading.md":
        return {
            "model": lambda images: images.mean((2, 3)),
            "criterion": torch.nn.functional.cross_entropy,
            "checkpoint": {},
            "uri": made_up.version,
            "transform": Compose([Resize((8, 8)), ToTensor()]),
        }
    return {"version": made_up.version, "id": made_up.id} if page == "outputs.md" else {}
