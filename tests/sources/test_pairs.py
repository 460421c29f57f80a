"""Folders that show the same scenes stop recognition, and class folders that only share names don't."""

import re

import numpy as np
import pytest
import yaml
from PIL import Image, ImageFilter, ImageOps

from shardmill.errors import InputError
from shardmill.sources import recognise
from support.masks import file_of
from support.pictures import TINTS, picture
from support.sources import rows, write_files

CHANGES = {
    "small": lambda image: image.reduce(4),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(3)),
    "hazy": lambda image: image.point(lambda level: 180 + level // 4),
    "shifted": lambda image: image.crop((3, 0, 128, 96)),
    "another sensor": lambda image: Image.fromarray(
        np.asarray(ImageOps.invert(image).convert("L"), np.uint16) * 40
    ),
}


def plant(data, one, other, change="small", numbers=range(8, 14)):
    for number in numbers:
        image = picture(number, (128, 96))
        pair = {one: image, other: CHANGES[change](image)}
        write_files(data, {name.format(number): file_of(own) for name, own in pair.items()})


def refusal(data):
    with pytest.raises(InputError, match="show the same scenes") as caught:
        recognise(str(data))
    message = str(caught.value)
    return message, [yaml.safe_load(line) for line in re.findall(r"sources: (.*?)(?:; or |$)", message)]


@pytest.mark.parametrize("change", CHANGES)
def test_the_pictures_tell_a_pair_and_each_offer_lists(data, list_, change):
    plant(data, "a/{:04d}.png", "b/{:04d}.png", change)
    message, (as_classes, *sides) = refusal(data)
    assert "a/0008.png and b/0008.png" in message
    assert list_(*as_classes).classes == ["a", "b"]
    for side, sources in zip("ab", sides, strict=True):
        assert rows(list_(*sources), "source", "label") == [
            (f"{data}/{side}/{number:04d}.png", None) for number in range(8, 14)
        ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("HR/{:04d}.png", "LR/X2/{:04d}x2.png"),
        ("norain/norain-{}.png", "rain/rain-{}.png"),
        ("clear/{}_outdoor_clear.png", "hazy/{}_outdoor_hazy.png"),
        ("clear/{0}.png", "hazy/{0}_0.{0}.png"),
        ("sharp/take{}/0.png", "blur/take{}/0.png"),
        ("train/street/sharp/{}.png", "train/street/blur/{}.png"),
        ("trainA/{}_A.png", "trainB/{}_B.png"),
    ],
)
def test_namesakes_are_found_however_they_are_marked(data, one, other):
    plant(data, one, other)
    refusal(data)


def test_two_pairs_are_enough_and_more_folders_hide_none(data):
    for scale in range(8):
        plant(data, "HR/{}.png", f"LR{scale}/{{}}.png", numbers=range(2))
    refusal(data)


@pytest.mark.parametrize("shape", ["{split}/{side}", "{side}/{split}", "DIV2K_{split}_{side}"])
def test_one_side_keeps_its_splits(data, list_, shape):
    for split, numbers in (("train", range(6)), ("valid", range(6, 8))):
        plant(
            data,
            *(shape.format(split=split, side=side) + "/{}.png" for side in ("HR", "LR")),
            "small",
            numbers,
        )
    listing = list_(*refusal(data)[1][1])
    assert rows(listing, "split") == ["train"] * 6 + ["val"] * 2
    assert all("HR/" in source for source in rows(listing, "source"))


@pytest.mark.parametrize("count", [1, 2, 3, 5, 6, 30])
@pytest.mark.parametrize("classes", [2, 5])
def test_class_folders_may_share_names(data, list_, classes, count):
    for label, number in np.ndindex(classes, count):
        image = picture([label, number], tint=TINTS[label])
        write_files(data, {f"c{label}/{number:04d}.jpg": file_of(image, "JPEG")})
    assert len(list_(*recognise(str(data))).classes) == classes


def test_several_classes_may_be_shot_in_the_same_poses(data, list_):
    for label, pose in np.ndindex(3, 8):
        image = Image.blend(picture([9, pose]), picture([label, pose]), 0.4)
        write_files(data, {f"c{label}/{pose}.png": file_of(image)})
    assert len(list_(*recognise(str(data))).classes) == 3


def frame(label, number):
    """A part that moves along a belt."""
    image = picture(0, (128, 96))
    image.paste((200 - 20 * label, 40, 40), (8 * number, 40, 8 * number + 12, 52))
    return image


def test_classes_may_pass_a_fixed_camera_in_the_same_way(data, list_):
    write_files(data, {f"c{c}/{n}.png": file_of(frame(c, n)) for c, n in np.ndindex(2, 12)})
    assert list_(*recognise(str(data))).classes == ["c0", "c1"]


def test_a_fixed_camera_in_two_sizes_is_a_pair(data):
    write_files(data, {f"x{s}/{n}.png": file_of(frame(0, n).reduce(s)) for s in (1, 2) for n in range(12)})
    refusal(data)


@pytest.mark.parametrize("seed", range(8))
def test_a_few_similar_pictures_are_no_pair_by_chance(data, list_, seed):
    for label, number in np.ndindex(2, 2):
        image = Image.blend(picture(0), picture([seed + 1, label, number]), 0.4)
        write_files(data, {f"c{label}/{number}.png": file_of(image)})
    assert list_(*recognise(str(data))).classes == ["c0", "c1"]


@pytest.mark.parametrize("image", [Image.new("L", (8, 8)), Image.new("L", (8, 8), 90), picture(0)])
def test_blank_or_identical_pictures_are_no_pair(data, list_, image):
    write_files(data, {f"c{c}/{n}.png": file_of(image) for c, n in np.ndindex(2, 6)})
    assert list_(*recognise(str(data))).classes == ["c0", "c1"]
