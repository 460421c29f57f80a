import json
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from shardmill.formats.coco import coco_categories
from shardmill.loaders import ShardDataset
from support.versions import labelled, publish, vector_of

SQUARE = {"label": "cat", "bbox": [8, 8, 16, 16], "polygons": [[8, 8, 24, 8, 24, 24, 8, 24]]}


def crowd():
    mask = np.zeros((48, 64), np.uint8, order="F")
    mask[8:16, :32] = 1
    return {
        "label": "dog",
        "bbox": [0, 8, 32, 8],
        "iscrowd": True,
        "rle": rle.encode(mask)["counts"].decode(),
    }


def written(tmp_path, fields, **options):
    rows = [row | {"label": None} | own for row, own in zip(labelled(len(fields)), fields, strict=True)]
    return Path(publish(tmp_path, rows, [{"format": "coco", **options}], classes=["cat", "dog"]).uri, "coco")


def test_pycocotools_reads_and_scores_the_kept_subset(tmp_path):
    folder = written(
        tmp_path,
        [
            {"source_id": 9, "objects": [SQUARE | {"object_id": 0}, crowd() | {"object_id": 70}]},
            {"source_id": 4, "objects": [SQUARE], "status": "unselected"},
            {"source_id": 2},
            {"source_id": 5, "objects": [SQUARE], "split": "val"},
        ],
    )
    coco = COCO(folder / "annotations/instances_train.json")
    assert (coco.getImgIds(), coco.getAnnIds(9)) == ([2, 9], [71, 70])
    assert [coco.annToMask(found).sum() for found in coco.imgToAnns[9]] == [256, 256]
    assert (folder / "train" / coco.imgs[9]["file_name"]).read_bytes() == labelled(1)[0]["data"]
    guess = {"image_id": 9, "category_id": 1, "bbox": SQUARE["bbox"], "score": 1}
    scores = COCOeval(coco, coco.loadRes([guess]), "bbox")
    scores.evaluate(), scores.accumulate(), scores.summarize()
    assert scores.stats[0] > 0.99
    assert COCO(folder / "annotations/instances_val.json").getImgIds() == [5]


def test_boxes_and_masks_follow_a_resize(tmp_path):
    folder = written(tmp_path, [{"objects": [SQUARE, crowd()]}], resize=24)
    coco = COCO(folder / "annotations/instances_train.json")
    (image,) = coco.imgs.values()
    assert (
        Image.open(folder / "train" / image["file_name"]).size
        == (image["width"], image["height"])
        == (32, 24)
    )
    assert [(found["bbox"], coco.annToMask(found).sum()) for found in coco.anns.values()] == [
        ([4, 4, 8, 8], 64),
        ([0, 4, 16, 4], 64),
    ]


def test_repeated_and_missing_ids_give_way_to_new_ones(tmp_path):
    own = {"objects": [SQUARE | {"object_id": 1}]}
    folder = written(tmp_path, [own | {"source_id": 3, "repeat": 2}, own | {"source_id": 3}, own])
    coco = COCO(folder / "annotations/instances_train.json")
    assert {id: len(found) for id, found in coco.imgToAnns.items()} == {3: 1, 4: 1, 5: 1, 6: 1}
    assert len(coco.anns) == 4


def test_keypoints_and_captions_get_their_own_files(tmp_path):
    marked = SQUARE | {"keypoints": [9, 9.5, 2, 0, 0, 0]}
    folder = (
        written(tmp_path, [{"objects": [marked, crowd()], "captions": ["un café", "a cat"]}, {}])
        / "annotations"
    )
    (person,) = COCO(folder / "person_keypoints_train.json").anns.values()
    assert (person["keypoints"], person["num_keypoints"]) == ([9, 9.5, 2, 0, 0, 0], 1)
    assert not any("keypoints" in found for found in COCO(folder / "instances_train.json").anns.values())
    assert [found["caption"] for found in COCO(folder / "captions_train.json").anns.values()] == [
        "un café",
        "a cat",
    ]


def test_a_dataset_without_objects_loads_with_its_labels_and_features(tmp_path):
    folder = written(tmp_path, [{"label": "dog"}, {"label": "cat"}], features=True)
    document = json.loads((folder / "annotations/instances_train.json").read_text())
    assert (sorted(image["label"] for image in document["images"]), document["annotations"]) == (
        ["cat", "dog"],
        [],
    )
    items = list(ShardDataset(folder.parent))
    assert [item["features"].tolist() for item in items] == [vector_of(item["id"]).tolist() for item in items]
    assert sorted(item["label"] for item in items) == [0, 1]


def test_categories_keep_their_records_and_order():
    own = [{"id": 18, "name": "dog", "supercategory": "animal"}, {"id": 2, "name": "cat"}]
    assert coco_categories(["cat", "eel", "dog"], own) == [*own, {"id": 19, "name": "eel"}]


def test_licences_keep_their_ids_unless_two_share_one(tmp_path):
    given = [(4, "CC BY"), (4, "Other"), (None, None), (4, "CC BY")]
    folder = written(
        tmp_path,
        [
            {"source_id": number, "user.license_id": id, "user.license": name}
            for number, (id, name) in enumerate(given)
        ],
    )
    document = json.loads((folder / "annotations/instances_train.json").read_text())
    assert [image.get("license") for image in document["images"]] == [4, 5, None, 4]
    assert [(one["id"], one["name"]) for one in document["licenses"]] == [(4, "CC BY"), (5, "Other")]
