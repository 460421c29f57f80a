"""The shipped IC-GAN, captioning and CIFAR recipes, through the real flow."""

import json
import pickle
import shutil
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from shardmill import flows
from shardmill.cli.app import main
from shardmill.compat.captioning import DataLoader, prepro_labels
from shardmill.compat.cifar import create_balanced_cifar_dataset
from support.models import TINY_DIM, tiny_model
from support.pictures import image_folder, picture
from support.research import contents, datasets

pytestmark = pytest.mark.usefixtures("prefect_server")


def run_shipped(name, folder, output, **changes):
    """Run a recipe as if it had been copied beside `folder/data`, and return its output's folder."""
    recipe = yaml.safe_load((files("shardmill.deployments") / f"{name}.yaml").read_text())
    recipe["outputs"][0] |= output
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | changes | {"store": str(folder / "store")}))
    return Path(flows.run(folder / "recipe.yaml").uri, recipe["outputs"][0]["format"])


def test_icgan_keeps_copies_and_agrees_with_the_commands(tmp_path):
    model = tiny_model(tmp_path / "model")
    image_folder(tmp_path / "data/train", {"a": 3, "b": 2})
    shutil.copy(tmp_path / "data/train/a/000.jpg", tmp_path / "data/train/b/copy.jpg")
    shutil.copytree(tmp_path / "data/train", tmp_path / "data/val")
    folder = run_shipped("icgan", tmp_path, {"model": model, "resolution": 16, "k_nn": 2})
    assert len(contents(folder)) == 6

    flags = ["--resolution", "16", "--split", "val", "--out_path", str(tmp_path / "out"), "--data_root"]
    main(["icgan", "extract", *flags, str(tmp_path / "data"), "--model", model, "--feature_augmentation"])
    main(["icgan", "neighbors", *flags, str(tmp_path / "out"), "--k_nn", "2"])
    for name in contents(tmp_path / "out"):
        for key, values in datasets(tmp_path / "out" / name).items():
            np.testing.assert_allclose(datasets(folder / name)[key], values, atol=1e-5, strict=True)


def test_cifar_gives_the_bytes_of_the_originals_function(tmp_path):
    batches, rng = tmp_path / "data/cifar-10-batches-py", np.random.default_rng(0)
    batches.mkdir(parents=True)
    pixels = rng.integers(256, size=(15, 3072), dtype=np.uint8).repeat(2, axis=0)
    for name in ("data_batch_1", "test_batch"):
        labels = rng.permutation(np.arange(30) % 10).tolist()
        (batches / name).write_bytes(pickle.dumps({b"data": pixels, b"labels": labels}, 2))
    select = {"per_class": 2, "strategy": "first", "apply_to": ["train", "test"]}
    folder = run_shipped("cifar", tmp_path, {}, select=select)
    for batch, name in (("data_batch_1", "train_data.bin"), ("test_batch", "test_data.bin")):
        create_balanced_cifar_dataset(batches / batch, tmp_path / name, 2)
        assert (folder / name).read_bytes() == (tmp_path / name).read_bytes()


def check_captions(tmp_path, annotations, images):
    output = {"model": tiny_model(tmp_path / "model"), "att_size": 3, "word_count_threshold": 1}
    source = {"kind": "karpathy", "uri": str(images), "annotations": str(annotations)}
    folder = run_shipped("captioning", tmp_path, output, sources=[source])
    prepro_labels(annotations, tmp_path / "own.json", tmp_path / "own", images, word_count_threshold=1)
    assert (folder / "cocotalk.json").read_bytes() == (tmp_path / "own.json").read_bytes()
    assert (folder / "cocotalk_label.h5").read_bytes() == (tmp_path / "own_label.h5").read_bytes()

    endings = {"json": ".json", "label_h5": "_label.h5", "fc_dir": "_fc.lmdb", "att_dir": "_att.lmdb"}
    paths = {f"input_{option}": f"{folder}/cocotalk{ending}" for option, ending in endings.items()}
    loader = DataLoader(SimpleNamespace(**paths, batch_size=2, seq_per_img=5))
    batch = loader.get_batch("train")
    assert batch["att_feats"].shape == (2, 9, TINY_DIM) and batch["fc_feats"].abs().sum() > 0
    listed, words = json.loads(annotations.read_text())["images"], loader.get_vocab()
    for info, captions in zip(batch["infos"], batch["gts"], strict=True):
        tokens = listed[info["ix"]]["sentences"][0]["tokens"][:16]
        expected = [token if token in words.values() else "UNK" for token in tokens]
        assert [words[str(number)] for number in captions[0] if number] == expected


def test_captions_go_from_karpathys_json_to_batches(tmp_path):
    (tmp_path / "images").mkdir()
    images = []
    for number, split in enumerate(["val", "restval", "train", "test"]):
        picture(number // 2).save(tmp_path / f"images/{9 - number}.jpg")
        sentences = [{"tokens": ["a", split, "dog"]}]
        images.append(
            {"filename": f"{9 - number}.jpg", "imgid": number, "split": split, "sentences": sentences}
        )
    (tmp_path / "captions.json").write_text(json.dumps({"images": images}))
    check_captions(tmp_path, tmp_path / "captions.json", tmp_path / "images")


def test_cocos_captions_go_from_karpathys_json_to_batches(tmp_path, data_dir):
    check_captions(tmp_path, data_dir / "captions/dataset_coco_tiny_derived.json", data_dir / "coco")
