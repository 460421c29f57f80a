import json

import numpy as np
import pytest
from pycocotools import mask as rle

from shardmill.errors import InputError
from shardmill.store import locators
from support.sources import (
    coco_document,
    coco_source,
    contents,
    jpeg,
    karpathy_document,
    karpathy_source,
    rows,
    tar_bytes,
    voc_files,
    voc_xml,
    write_files,
    zip_bytes,
)


def objects(listing, *columns):
    keys = dict(rows(listing, "id", "key"))
    return [(keys[record["id"]], *map(record.get, columns)) for record in listing.objects.to_pylist()]


def test_coco_classes_follow_the_json_whatever_their_ids(list_, data):
    listing = list_(coco_source(data))
    assert listing.classes == ["dog", "cat"]
    assert listing.categories == coco_document()["categories"]
    assert rows(listing, "source_id", "label", "labels", "drawn_width")[:2] == [
        (1, "dog", ["dog"], 64),
        (2, None, ["dog", "cat"], 64),
    ]
    assert objects(listing, "object_id", "label", "bbox")[2] == ("0002.jpg", 203, "cat", [7, 6, 20, 10])


def test_coco_files_about_the_same_images_merge(list_, data):
    source, people, captions = coco_source(data), coco_document(), coco_document()
    people["annotations"] = [people["annotations"][0] | {"keypoints": [5, 6, 2]}]
    people["categories"] = [{"id": 18, "name": "dog", "keypoints": ["nose"]}]
    captions = {
        "images": captions["images"],
        "annotations": [{"id": 118, "image_id": "2", "caption": " two \n"}],
    }
    write_files(data, {"k.json": json.dumps(people), "c.json": json.dumps(captions).encode("utf-16")})
    listing = list_(source | {"annotations": [source["annotations"], data / "k.json", data / "c.json"]})
    assert [keypoints for _, keypoints in objects(listing, "keypoints")] == [[5, 6, 2], None, None, None]
    assert rows(listing, "captions") == [None, ["two"], None]
    assert listing.categories[0] == {
        "id": 18,
        "name": "dog",
        "supercategory": "animal",
        "keypoints": ["nose"],
    }


def test_coco_with_optional_keys_left_out_and_bad_annotations(list_, data):
    mask = np.zeros((48, 64), np.uint8, order="F")
    mask[2:5, 1:3] = 1
    counts = rle.encode(mask)["counts"].decode()
    shapes = [
        {"segmentation": [0, 0, 4, 0, 4, 3], "bbox": [0, None, 4, 3]},
        {"bbox": ["1", 2, 3, 4], "segmentation": [[1, 2, 3, 4]]},
        {"segmentation": {"size": [48, 64], "counts": [50, 3, 45, 3, 2971]}, "iscrowd": 1},
        {"segmentation": {"size": [48, 64], "counts": counts}},
        {"bbox": [0, 0, 1, 1], "segmentation": {"size": [48, 64], "counts": "oo0oo0"}},
        {"bbox": [0, 0, float("nan"), 1]},
        {"bbox": [0, 0, 1, 1], "image_id": 99},
        {"bbox": [0, 0, 2, 2], "category_id": 5},
    ]
    document = coco_document(2)
    document["images"] = [{"id": 1, "file_name": "0001.jpg"}, {"id": 2, "file_name": "0002.jpg"}]
    document["annotations"] = [{"image_id": 1, "category_id": 3} | shape for shape in shapes]
    listing = list_(coco_source(data, document))
    assert [
        found[1:] for found in objects(listing, "label", "bbox", "area", "polygons", "rle", "iscrowd")
    ] == [
        ("cat", [0, 0, 4, 3], 6, [[0, 0, 4, 0, 4, 3]], None, False),
        ("cat", [1, 2, 3, 4], 12, None, None, False),
        ("cat", [1, 2, 2, 3], 6, None, counts, True),
        ("cat", [1, 2, 2, 3], 6, None, counts, False),
        ("cat", [0, 0, 1, 1], 1, None, None, False),
        ("5", [0, 0, 2, 2], 4, None, None, False),
    ]
    assert rows(listing, "status", "labels", "drawn_height") == [
        ("kept", ["cat", "5"], 48),
        ("kept", [], None),
    ]
    for words in (
        "Boxes computed",
        "three or more points",
        "don't fit",
        "no usable box",
        "image is not listed",
        "named by their id",
    ):
        assert sum(words in note for note in listing.notes) == 1


def test_coco_images_that_are_missing_or_outside_the_root_fail(list_, data):
    source, document = coco_source(data), coco_document(6)
    write_files(data, {"secret.jpg": "no"})
    document["images"][1]["file_name"] = "../secret.jpg"
    document["images"][2]["file_name"] = str(data / "secret.jpg")
    del document["images"][4]["file_name"]
    document["images"][5]["id"] = 4
    write_files(data, {"instances.json": json.dumps(document)})
    assert rows(list_(source), "reason") == [
        None,
        *["its path leaves the source's root"] * 2,
        "two images have the id 4",
        "image 5 has no file_name",
        "two images have the id 4",
    ]


def test_images_are_looked_up_again_though_the_json_is_parsed_once(list_, data):
    source = coco_source(data)
    first = list_(source)
    (data / "images/0002.jpg").unlink()
    second = list_(source)
    assert (rows(second, "reason"), second.uses) == ([None, "the file is missing", None], first.uses)
    assert len(list_(coco_source(data, coco_document(4))).samples) == 4


def test_coco_from_archives(list_, data):
    plain = list_(coco_source(data / "plain"))
    images = {f"val2017/{path.name}": path.read_bytes() for path in (data / "plain/images").iterdir()}
    annotations = {"annotations/val.json": json.dumps(coco_document())}
    write_files(
        data,
        {
            "val.zip": zip_bytes(images),
            "a.zip": zip_bytes(annotations),
            "all.tar": tar_bytes(images | annotations),
        },
    )
    for uri, inside in (("val.zip", "a.zip"), ("all.tar/val2017", "all.tar/annotations/val.json")):
        listing = list_({"kind": "coco", "uri": data / uri, "annotations": data / inside})
        assert (listing.objects, contents(listing)) == (plain.objects, contents(plain))


@pytest.mark.parametrize("kind", ["coco", "karpathy"])
@pytest.mark.parametrize(
    "text", ['{"images": [', "[]", '{"images": [1]}', "[" * 100_000], ids=lambda text: text[:15]
)
def test_a_malformed_json_is_named(list_, data, kind, text):
    with pytest.raises(InputError, match=r"bad\.json is not"):
        list_({"kind": kind, "uri": write_files(data, {"bad.json": text}), "annotations": data / "bad.json"})


def test_karpathy(list_, data):
    document = karpathy_document()
    del document["images"][2]["cocoid"], document["images"][2]["split"]
    document["images"][3]["sentences"] = [
        {"tokens": ["Only", "tokens"]},
        {"raw": "Only raw!"},
        {"tokens": []},
    ]
    listing = list_(karpathy_source(data, document))
    assert rows(listing, "key", "split", "source_split", "source_id") == [
        ("pictures/0.jpg", "train", "train", 500),
        ("pictures/1.jpg", "train", "restval", 501),
        ("pictures/2.jpg", "unassigned", None, 2),
        ("pictures/3.jpg", "test", "test", 503),
    ]
    assert rows(listing, "captions", "tokens")[3] == (
        ["Only tokens", "Only raw!"],
        [["Only", "tokens"], ["only", "raw"]],
    )
    assert "no words: 1, such as pictures/3.jpg" in listing.notes[0]


@pytest.mark.parametrize("packed", [False, True])
def test_voc_boxes_become_zero_based(list_, data, packed):
    members = voc_files() | {"SegmentationClass/a.png": "mask", "ImageSets/Main/cat_train.txt": "a 1\n"}
    official = tar_bytes({f"VOCdevkit/VOC2012/{name}": content for name, content in members.items()})
    write_files(data, {"voc.tar": official} if packed else members)
    listing = list_({"kind": "voc", "uri": data / "voc.tar" if packed else data})
    assert rows(listing, "key", "split", "labels") == [
        ("a.jpg", "train", ["dog", "cat"]),
        ("b.jpg", "val", ["cat"]),
        ("c.jpg", "train", []),
    ]
    assert objects(listing, "label", "bbox", "difficult")[:2] == [
        ("a.jpg", "dog", [10, 5, 20, 10], False),
        ("a.jpg", "cat", [0, 0, 64, 48], True),
    ]
    assert contents(listing) == [jpeg(seed) for seed in range(3)]


def test_voc_beside_its_images_with_faults(list_, data):
    boxes = [("café", (0, 0, 9.5, 9), False), ("dog", (9, 9, 1, 1), False)]
    members = {
        "a.xml": voc_xml("renamed.jpg", boxes).encode("cp1252"),
        "b.xml": "<annotation><object>",
        "c.xml": voc_xml("c.jpg", []),
        "d.xml": '<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>',
    }
    write_files(data, members | dict.fromkeys(["a.png", "b.jpg", "d.jpg", "e.jpg"], "x"))
    listing = list_({"kind": "voc", "uri": data})
    assert [key for key, status in rows(listing, "key", "status") if status == "failed"] == [
        "b.jpg",
        "c.jpg",
        "d.jpg",
    ]
    assert objects(listing, "label", "bbox") == [("a.png", "café", [0, 0, 9.5, 9])]
    assert "no usable box: 1" in listing.notes[0]


def test_real_coco_agrees_with_pycocotools(list_, data_dir):
    from pycocotools.coco import COCO

    path = data_dir / "coco/annotations/instances_train2017.json"
    listing, theirs = list_({"kind": "coco", "uri": data_dir / "coco", "annotations": path}), COCO(path)
    assert set(rows(listing, "status")) == {"kept"}
    assert len(listing.objects) == len(theirs.anns)
    for ours in listing.objects.to_pylist():
        given = theirs.anns[ours["object_id"]]
        assert (ours["bbox"], ours["label"]) == (given["bbox"], theirs.cats[given["category_id"]]["name"])
        assert (
            ours["polygons"] == given["segmentation"]
            or ours["rle"] == theirs.annToRLE(given)["counts"].decode()
        )


def test_coco_licences_travel_with_their_images(list_, data):
    document = coco_document() | {"licenses": [{"id": "4", "name": "CC BY", "url": "http://cc"}, None]}
    document["images"][0]["license"], document["images"][1]["license"] = 4, 9
    listing = list_(coco_source(data, document))
    assert rows(listing, "user.license_id", "user.license", "user.license_url") == [
        (4, "CC BY", "http://cc"),
        (9, None, None),
        (None, None, None),
    ]


def test_a_voc_file_that_cannot_be_read_fails_alone(list_, data, monkeypatch):
    read = locators._read_file
    monkeypatch.setattr(
        locators, "_read_file", lambda path, hint: PermissionError() if "a.xml" in path else read(path, hint)
    )
    listing = list_({"kind": "voc", "uri": write_files(data, voc_files())})
    assert rows(listing, "status") == ["failed", "kept", "kept"]
    assert "a.xml can't be read" in rows(listing, "reason")[0]
