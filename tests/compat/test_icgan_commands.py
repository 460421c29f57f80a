import csv
import json

import h5py
import numpy as np
import pytest
import torch

from shardmill.cli.app import main
from shardmill.compat.icgan import get_dataset_hdf5, listing
from shardmill.errors import InputError
from support.models import TINY_DIM, tiny_model
from support.pictures import picture
from support.research import contents, datasets, layout, upload, write_output

# In the original's order: a folder's own files come before those of its sub-folders.
FILES = ["a/10.png", "a/9.png", "a/z.png", "a/sub/0.png", "c/0.png", "c-d/0.png"]
LABELS = [0, 0, 0, 0, 2, 3]
FEATS = "toy16_feats_classification_resnet50"


def icgan(command, data_root, out_path, flags=""):
    flags = flags if "--which_dataset" in flags else f"--which_dataset toy {flags}"
    places = ["--data_root", str(data_root), "--out_path", str(out_path)]
    main(["icgan", command, *places, "--resolution", "16", *flags.split()])


def refused(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        icgan(*arguments)
    return capsys.readouterr().err


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def photos(tmp_path):
    for number, name in enumerate([*FILES, "loose.png", ".ipynb_checkpoints/0.png"]):
        (path := tmp_path / "data/train" / name).parent.mkdir(parents=True, exist_ok=True)
        picture(number, (30 + number, 21)).save(path)
    (tmp_path / "data/train/b").mkdir()
    return tmp_path / "data/train"


def test_the_commands_write_what_the_output_writes(photos, model, tmp_path, capsys):
    icgan(
        "extract",
        photos,
        tmp_path / "out",
        f"--pretrained_model_path {model} --feature_augmentation --batch_size 4 --chunk_size 5 --compression",
    )
    icgan(
        "neighbors",
        tmp_path / "out",
        tmp_path / "out",
        "--k_nn 5 --chunk_size 5 --compression --num_workers 2",
    )
    assert "Label agreement for k = 5: 0.4000" in capsys.readouterr().out

    samples = [{"data": (photos / name).read_bytes(), "label": name.split("/")[0]} for name in FILES]
    output = {"format": "icgan", "model": model, "resolution": 16, "chunk_size": 5, "compression": True}
    folder = write_output(tmp_path / "output", samples, output, classes=["a", "b", "c", "c-d"])
    assert contents(folder).keys() == contents(tmp_path / "out").keys()
    for name in contents(folder):
        assert layout(folder / name) == layout(tmp_path / "out" / name)
        for key, values in datasets(folder / name).items():
            np.testing.assert_allclose(datasets(tmp_path / "out" / name)[key], values, atol=1e-5)


def test_a_swav_checkpoint_gives_its_backbones_features(photos, tmp_path):
    import timm

    torch.manual_seed(0)
    network = timm.create_model("resnet18", num_classes=0, layers=(1, 1, 1, 1), zero_init_last=False).eval()
    heads = {"projection_head.0.weight": torch.ones(2, 512), "prototypes.weight": torch.ones(3, 2)}
    torch.save(
        {f"module.{k}": v for k, v in (network.state_dict() | heads).items()}, tmp_path / "swav.pth.tar"
    )
    icgan(
        "extract",
        photos,
        tmp_path,
        f"--feature_extractor selfsupervised --pretrained_model_path {tmp_path}/swav.pth.tar",
    )
    pixels = torch.from_numpy(datasets(tmp_path / "toy16_xy.hdf5")["imgs"]) / 255
    mean, std = torch.tensor([0.485, 0.456, 0.406, 0.229, 0.224, 0.225]).view(2, 3, 1, 1)
    expected = network(torch.nn.functional.interpolate((pixels - mean) / std, 224, mode="bicubic")).detach()
    (features,) = datasets(tmp_path / "toy16_feats_selfsupervised_resnet50.hdf5").values()
    np.testing.assert_allclose(features, expected, atol=1e-4)


def test_a_bad_image_has_a_row_in_neither_file_and_is_recorded(photos, model, tmp_path, capsys):
    good = (photos / "a/9.png").read_bytes()
    (photos / "a/9.png").write_bytes(b"broken")
    icgan("extract", photos, tmp_path / "out", "--save_images_only --batch_size 1")
    icgan("extract", photos, tmp_path / "out", f"--save_features_only --model {model} --batch_size 1")
    assert "Skipped 1 of 6 images" in capsys.readouterr().err
    assert datasets(tmp_path / "out/toy16_xy.hdf5")["labels"].tolist() == LABELS[1:]
    assert datasets(tmp_path / f"out/{FEATS}.hdf5")["feats"].shape == (5, TINY_DIM)
    (row,) = csv.DictReader((tmp_path / "out/toy16_skipped.csv").read_text().splitlines())
    assert row["source"].endswith("a/9.png") and row["reason"]
    (photos / "a/9.png").write_bytes(good)
    icgan("extract", photos, tmp_path / "out", "--save_images_only")
    assert not (tmp_path / "out/toy16_skipped.csv").exists()


def test_both_commands_work_on_s3(photos, model, bucket):
    icgan(
        "extract",
        upload(photos.parent, f"{bucket}/in"),
        f"{bucket}/out",
        f"--which_dataset imagenet --model {model}",
    )
    icgan("neighbors", f"{bucket}/out", f"{bucket}/out", "--which_dataset imagenet --k_nn 2")
    assert get_dataset_hdf5(16, f"{bucket}/out", instance_cond=True, k_nn=2).sample_nns.shape == (6, 2)


def test_imagenet_lt_follows_its_list(photos, tmp_path, capsys):
    flags = "--which_dataset imagenet_lt --save_images_only"
    assert "ImageNet_LT_train.txt is not in" in refused(capsys, "extract", photos.parent, tmp_path, flags)
    listed = photos.parent / "ImageNet_LT_train.txt"
    listed.write_text("x/c/0.png 7\r\ntrain/a/9.png 2\r\n\r\n", "utf-8-sig")
    assert listing.list_longtail(str(photos.parent), "train", "")["key"].to_pylist() == ["c/0.png", "a/9.png"]
    icgan("extract", photos.parent, tmp_path, flags)
    assert datasets(tmp_path / "ILSVRC16longtail_xy.hdf5")["labels"].tolist() == [7, 2]
    listed.write_text("train/c/0.png 7\ntrain/a/9.png cat\n")
    assert f"Line 2 of {listed}" in refused(capsys, "extract", photos.parent, tmp_path, flags)


def write_coco(folder, images):
    """Each image is a string of objects: things (t; small, s; crowd, c) and stuff (u; other, o)."""
    listed = [{"id": -id, "file_name": f"{id}.png", "width": 10, "height": 10} for id in range(len(images))]
    categories = [{"id": id, "name": name} for id, name in enumerate(["dog", "sky", "other"])]
    for name, kinds in (("instances", "tsc"), ("stuff", "uo")):
        annotations = [
            {"image_id": -id, "category_id": "uo".find(kind) + 1, "iscrowd": int(kind == "c")}
            | {"bbox": [0, 0, 1, 2 if kind == "s" else 3]}
            for id, objects in enumerate(images)
            for kind in objects
            if kind in kinds
        ]
        document = {"images": listed, "annotations": annotations, "categories": categories}
        (folder / f"{name}.json").write_text(json.dumps(document))
    return str(folder / "instances.json"), str(folder / "stuff.json")


def test_coco_takes_images_with_stuff_and_three_to_eight_large_objects(tmp_path):
    paths = write_coco(
        tmp_path, ["ttu", "ttt", "tu", "tsu", "tcu", "tto", "ttto", "t" * 7 + "u", "t" * 8 + "u"]
    )
    for split, chosen in (("train", [0, 6, 7]), ("val", [0, 4, 6, 7])):
        keys = listing.list_coco_stuff(str(tmp_path), split, *paths)["key"].to_pylist()
        assert keys == [f"{id}.png" for id in chosen]
    paths = write_coco(tmp_path, ["ttu"] * 1026)
    assert len(listing.list_coco_stuff(str(tmp_path), "val", *paths)) == 1024
    assert listing.list_coco_stuff(str(tmp_path), "test", *paths)["key"].to_pylist() == [
        "1024.png",
        "1025.png",
    ]
    (tmp_path / "stuff.json").write_text('{"images": [], "annotations": [{"image_id": 0}]}')
    with pytest.raises(InputError, match=r"stuff\.json lacks a field"):
        listing.list_coco_stuff(str(tmp_path), "val", *paths)


def test_coco_is_not_cropped(tmp_path):
    instances, stuff = write_coco(tmp_path, ["ttu"])
    picture(0).save(tmp_path / "0.png")
    flags = f"--split val --save_images_only --instance_json {instances} --stuff_json {stuff}"
    icgan("extract", tmp_path, tmp_path, f"--which_dataset coco {flags}")
    written = datasets(tmp_path / "COCO16_val_xy.hdf5")
    assert np.array_equal(written["imgs"][0].transpose(1, 2, 0), picture(0).resize((16, 16), 2))
    assert written["labels"].tolist() == [0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--save_images_only --save_features_only", "would write nothing"),
        ("--feature_extractor selfsupervised", "needs --pretrained_model_path"),
        ("--which_dataset coco", "needs both --instance_json"),
        ("--which_dataset imagenet --split val", "val does not exist"),
        ("--pretrained_model_path ./absent.pth", "absent.pth"),
    ],
)
def test_bad_flags_write_nothing(photos, tmp_path, capsys, flags, message):
    assert message in refused(capsys, "extract", photos, tmp_path / "out", flags)
    assert not contents(tmp_path / "out")


def test_neighbors_checks_the_features_and_survives_identical_rows(tmp_path, capsys):
    def search(features, flags):
        with h5py.File(tmp_path / f"{FEATS}.hdf5", "w") as file:
            file["feats"] = features
        return "neighbors", tmp_path, tmp_path, flags

    error = refused(capsys, *search([[1.0, 2], [0, 0], [3, 4], [np.nan, 1]], "--k_nn 2"))
    assert f"{FEATS}.hdf5 has features that are zero, NaN or infinite (rows 1, 3)" in error
    assert "from 1 to 4" in refused(capsys, *search(np.ones((5, 3)), "--k_nn 5"))
    assert len(contents(tmp_path)) == 1
    icgan(*search(np.ones((5, 3)), "--k_nn 2"))
    assert "unknown, without labels" in capsys.readouterr().out
    found = datasets(tmp_path / f"{FEATS}_nn_k2.hdf5")
    assert found["sample_nns"].tolist() == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1]]
    assert not found["sample_nns_radius"].any()


def test_golden_extract(golden_dir, model, tmp_path):
    golden = golden_dir / "ic_gan"
    icgan(
        "extract",
        golden / "images",
        tmp_path,
        f"--chunk_size 8 --batch_size 12 --feature_augmentation --compression --model {model}",
    )
    assert layout(tmp_path / "toy16_xy.hdf5") == layout(golden / "toy16_xy.hdf5")
    ours, theirs = datasets(tmp_path / "toy16_xy.hdf5"), datasets(golden / "toy16_xy.hdf5")
    assert np.array_equal(ours["labels"], theirs["labels"])
    assert set(np.unique(ours["imgs"].astype(int) - theirs["imgs"])) == {0, 1}
    assert str(layout(tmp_path / f"{FEATS}.hdf5")) == str(layout(golden / f"{FEATS}.hdf5")).replace(
        "2048", str(TINY_DIM)
    )


@pytest.mark.parametrize(("k", "flags", "agreement"), [(5, "", "0.7875"), (20, "--compression", "0.3375")])
def test_golden_neighbors(golden_dir, tmp_path, capsys, k, flags, agreement):
    icgan("neighbors", golden_dir / "ic_gan", tmp_path, f"--chunk_size 8 --k_nn {k} {flags}")
    assert agreement in capsys.readouterr().out
    ours, theirs = (folder / f"{FEATS}_nn_k{k}.hdf5" for folder in (tmp_path, golden_dir / "ic_gan"))
    assert layout(ours) == layout(theirs)
    for key, values in datasets(theirs).items():
        np.testing.assert_allclose(datasets(ours)[key], values, atol=1e-6, rtol=0)
