"""Masks and deep images through the whole flow."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from shardmill import flows, open_dataset
from shardmill.loaders import ShardDataset, ShardLoader
from shardmill.sources import recognise
from shardmill.store.versions import open_version
from shardmill.takedown import forget, plan_takedown
from support.masks import COLORS, file_of, scene, values_of
from support.pictures import picture
from support.runs import computed, recipe_for
from support.sources import listed, voc_xml, write_files
from support.versions import GENERAL_FORMATS


def by_name(uri, format=None):
    dataset = ShardDataset(uri, format=format)
    names = [source.rsplit("/", 1)[1].split(".")[0] for source in dataset.samples["source"].to_pylist()]
    return {name: dataset[row] | {"data": dataset.read(row)} for row, name in enumerate(names)}


def test_masks_stay_with_their_images(tmp_path, store):
    root, colors = tmp_path / "scans", COLORS * [[0], [1], [1]]
    files, exif = {}, Image.Exif()
    for number in range(16):
        pixels, mask = scene(number)
        files |= {f"{number}.png": file_of(pixels), f"{number}_mask.png": file_of(colors.astype("u1")[mask])}
    exif[0x0112] = 6
    files |= {"0.png": file_of(scene(0)[0], exif=exif), "1_mask.png": b"", "2_mask.png": file_of(mask[1:])}
    del files["3_mask.png"]
    write_files(root, files | {"list.csv": "path\n" + "".join(f"{n}.png\n" for n in range(16))})
    recipe = recipe_for(root, store, outputs=[{"format": name} for name in (*GENERAL_FORMATS, "coco")])
    recipe["sources"] = [{"kind": "table", "uri": str(root / "list.csv"), "masks": "_mask"}]
    first = flows.run(recipe)

    version = open_version(first.uri)
    reasons = sorted(version.table()["reason"].drop_null().to_pylist())
    assert [reason.rsplit(": ", 1)[-1] for reason in reasons] == [
        "the file is empty",
        "it is 64x47, and the image 64x48",
        "its mask is missing",
    ]
    assert version.manifest["mask_colors"] == ["#000000", "#283cdc", "#dc2828"]
    expected = {str(number): np.take([0, 2, 1], scene(number)[1]) for number in (0, *range(4, 16))}
    expected["0"] = np.rot90(expected["0"], -1)

    # A new colour leaves the numbers of the others alone.
    write_files(root, {"4_mask.png": file_of(np.full((48, 64, 3), (0, 0, 9), np.uint8))})
    expected["4"] = np.full((48, 64), 3)
    second = flows.run(recipe)
    assert second.version != first.version
    assert "ingest" not in computed(second)

    dataset, names = str(store / "datasets/photos"), [str(root / "5.png")]
    forget(dataset, names, plan_takedown(dataset, names))
    del expected["5"]
    for format in version.outputs:
        np.testing.assert_equal(
            {n: item["mask"].numpy() for n, item in by_name(dataset, format).items()}, expected
        )
    assert len(list((store / "datasets").glob("photos/*/folder/masks/train/*"))) == len(expected)


@pytest.mark.parametrize(
    ("values", "failed"), [((255, 255, 1, 0), "2"), ((1, 1, 255, 0), "0123"), ((0, 0, 0, 0), "0123")]
)
def test_a_jpeg_mask_counts_only_among_white_ones(tmp_path, store, values, failed):
    files = {"4.png": file_of(picture(4)), "4_mask.png": file_of(scene(4)[1] * 0)}
    for n, value in enumerate(values):
        mask = (scene(n)[1] > 0) * np.uint8(value)
        files |= {f"{n}.png": file_of(picture(n)), f"{n}_mask.jpg": file_of(mask, "JPEG")}
    write_files(root := tmp_path / "scans", files)
    recipe = recipe_for(root, store, max_failed=0.9)
    recipe["sources"] = [{"kind": "folder", "uri": str(root), "masks": "_mask"}]
    rows = open_version(flows.run(recipe).uri).table().to_pylist()
    lost = [row for row in rows if row["status"] == "failed"]
    assert sorted(Path(row["source"]).stem for row in lost) == list(failed)
    assert all(row["reason"].endswith("again as a PNG") for row in lost)


@pytest.mark.parametrize("kind", ["folder", "voc"])
def test_recognised_masks_pass_the_audit_and_reach_the_loader(tmp_path, store, model, kind):
    root, files = tmp_path / "scenes", {}
    for number in range(8):
        split, palette = ("val" if number < 3 else "train"), Image.fromarray(scene(number)[1])
        palette.putpalette(COLORS.ravel().tolist())
        images, masks = (
            ("JPEGImages", "SegmentationClass") if kind == "voc" else (f"{split}/images", f"{split}/masks")
        )
        files[f"{images}/{number}.png"] = file_of(picture(number, (64, 48)))
        if number:
            files[f"{masks}/{number}.png"] = file_of(palette)
    if kind == "voc":
        files |= {f"Annotations/{number}.xml": voc_xml(f"{number}.png", []) for number in range(8)}
        files |= {"ImageSets/Main/val.txt": "0\n1\n2", "ImageSets/Main/train.txt": "3\n4\n5\n6\n7"}
    write_files(root, files)
    outputs = [{"format": "webdataset"}, {"format": "huggingface"}]
    result = flows.run(recipe_for(root, store, model, outputs=outputs) | {"sources": recognise(str(root))})

    assert "audit" in computed(result)
    loader = ShardLoader(result.uri, split="val", image_size=(48, 64), augment=False, num_workers=0)
    (batch,) = loader
    sources = dict(zip(*loader.samples.select(["id", "source"]).to_pydict().values(), strict=True))
    found = {
        Path(sources[id]).stem: mask.numpy() for id, mask in zip(batch["id"], batch["mask"], strict=True)
    }
    bare = {"0": np.full((48, 64), 255)} if kind == "voc" else {}
    np.testing.assert_equal(found, bare | {str(number): scene(number)[1] for number in (1, 2)})
    # What stands in for a missing mask is none when the shards are read as a source.
    for output in outputs:
        again = listed(store, {"kind": output["format"], "uri": result.uri}).samples
        assert again["mask_file"].null_count == len(bare)


def depth_map(seed, farthest):
    values = np.random.default_rng(seed).integers(0, farthest, (6, 8), np.uint16).repeat(8, 0).repeat(8, 1)
    values[:16, :16] = 3000
    return file_of(values)


def test_deep_images_keep_their_bytes_and_share_one_scale(tmp_path, store, model):
    root = tmp_path / "depth"
    files = {f"{number}.png": depth_map(number, 3500 if number % 2 else 16_000) for number in range(6)}
    write_files(root, files | {"photo.png": file_of(scene(0)[0])})
    recipe = recipe_for(
        root, store, model, outputs=[{"format": "webdataset"}, {"format": "hdf5", "resize": 24}]
    )

    def walls(result):
        loader = ShardLoader(result.uri, image_size=(48, 64), augment=False, dtype=torch.uint8, num_workers=0)
        (batch,) = loader
        deep = loader.samples.filter(loader.samples["white_level"].is_valid())["id"].to_pylist()
        seen = {int(batch["image"][batch["id"].index(id), 0, 4, 4]) for id in deep}
        return seen | {open_dataset(result.uri).image(id).getpixel((4, 4))[0] for id in deep}

    first = flows.run(recipe)
    assert open_version(first.uri).manifest["levels"] == {"folder": [0, 16383]}
    assert walls(first) == {47}
    assert by_name(first.uri)["1"]["data"] == files["1.png"]
    assert np.array_equal(
        values_of(by_name(first.uri, "hdf5")["1"]["data"]), values_of(files["1.png"])[::2, ::2]
    )

    write_files(root, {"far.png": depth_map(9, 60_000)})
    second = flows.run(recipe)
    assert (walls(second), computed(second)["embed"]) == ({47}, 1)
    assert any("clips 1 of them" in note for note in second.notes)

    recipe["sources"][0]["levels"] = [0, 6000]
    third = flows.run(recipe)
    assert (walls(third), computed(third)["embed"]) == ({128}, 7)
    before, after = (open_dataset(result.uri).features() for result in (second, third))
    assert (before != after).any(axis=1).sum() == 7
