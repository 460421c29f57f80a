import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools import mask as rle

from shardmill.errors import InputError
from shardmill.images.masks import resize_mask
from shardmill.loaders import Augment, ShardDataset, ShardLoader
from support.masks import classes_shown, file_of, scene, scenes
from support.versions import GENERAL_FORMATS, output, publish, sample_id


def batch_of(version, split="train", **options):
    return next(iter(ShardLoader(version.uri, split, num_workers=0, dtype=torch.uint8, **options)))


@pytest.mark.parametrize("format", [*GENERAL_FORMATS, "coco"])
def test_every_output_keeps_each_mask_with_its_image(tmp_path, format):
    samples = [*scenes(4), {"data": file_of(scene(4)[0])}]
    version = publish(tmp_path, samples, [output(format, resize=24, features=True)])
    expected = {sample_id(n): resize_mask(scene(n)[1], 32, 24) for n in range(4)}
    for item in ShardDataset(version.uri):
        assert item["mask"].dtype == torch.int64
        assert np.array_equal(item["mask"], expected.get(item["id"], np.full((24, 32), 255)))


@pytest.mark.parametrize("fit", ["crop", "pad"])
def test_masks_are_cropped_and_flipped_with_their_images(tmp_path, fit):
    batch = batch_of(publish(tmp_path, scenes(24)), image_size=(56, 72), augment=Augment((0.3, 1)), fit=fit)
    assert (batch["mask"].shape, batch["mask"].dtype) == ((24, 56, 72), torch.int64)
    assert (batch["mask"] == 255).any() == (fit == "pad")
    for image, mask in zip(batch["image"], batch["mask"].numpy(), strict=True):
        assert (classes_shown(image) == mask)[mask != 255].mean() > 0.98


def test_evaluation_letterboxes_boxes_and_masks(tmp_path):
    edge = {"label": "cat", "bbox": [0, 0, 8, 8], "polygons": [[0, 0, 8, 0, 8, 8, 0, 8]]}
    version = publish(tmp_path, [{"data": file_of(scene(0, (64, 32))[0]), "split": "val", "objects": [edge]}])
    batch = batch_of(version, "val", image_size=32, ignore_index=-100)
    expected = np.full((32, 32), -100)
    expected[8:24], expected[8:12, :4] = 0, 1
    assert np.array_equal(batch["mask"][0], expected)
    assert np.array_equal(batch["image"][0, 0] == 0, expected == -100)
    assert (batch["boxes"][0].tolist(), batch["image_box"].tolist()) == ([[0, 8, 4, 12]], [[0, 8, 32, 24]])
    assert not len(batch_of(version, "val", image_size=32, fit="crop")["boxes"][0])
    assert "mask" not in batch_of(version, "val", masks=False)
    with pytest.raises(InputError, match="fit is 'fill'"):
        batch_of(version, "val", fit="fill")


def test_polygons_and_rle_are_drawn_as_pycocotools_draws_them(tmp_path):
    random, samples, expected = np.random.default_rng(0), [], {}
    for number in range(12):
        ring = (random.random((7, 2)) * (160, 120)).ravel().tolist()
        (encoded,) = rle.frPyObjects([ring], 120, 160)
        shape = {"rle": encoded["counts"].decode()} if number % 2 else {"polygons": [ring]}
        found = {"label": "dog", "bbox": rle.toBbox(encoded).tolist()} | shape
        samples.append({"data": file_of(scene(number, (160, 120))[0]), "objects": [found]})
        expected[sample_id(number)] = 2 * rle.decode(encoded), 0 if number % 2 else 0.01
    for item in ShardDataset(publish(tmp_path, samples, classes=["cat", "dog"]).uri):
        mask, tolerance = expected[item["id"]]
        assert (item["mask"].numpy() != mask).mean() <= tolerance


def test_the_example_learns_to_segment(tmp_path, monkeypatch, capsys):
    version = publish(tmp_path, scenes(48) + scenes(8, "val", 48))
    monkeypatch.setattr(sys, "argv", ["segment.py", version.uri, "--classes=3", "--size=24", "--epochs=8"])
    torch.manual_seed(0)
    runpy.run_path(os.fspath(Path(__file__).parents[2] / "examples/segment.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 70
