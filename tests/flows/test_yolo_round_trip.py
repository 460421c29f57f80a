import json
from pathlib import Path

import numpy as np

from shardmill import flows
from shardmill.loaders import ShardLoader
from support.runs import NO_AUDIT


def objects_by_picture(annotations, images):
    """By each picture's bytes, since its name changes on the way."""
    document = json.loads(annotations.read_text())
    names = {category["id"]: category["name"] for category in document["categories"]}
    found = {image["id"]: ((images / image["file_name"]).read_bytes(), []) for image in document["images"]}
    for one in document["annotations"]:
        found[one["image_id"]][1].append((names[one["category_id"]], one["bbox"]))
    return dict(found.values())


def test_coco_to_yolo_and_back_keeps_real_boxes(data_dir, prefect_server, tmp_path):
    def convert(source, format):
        recipe = {"name": format, "sources": [source], "audit": NO_AUDIT, "outputs": [{"format": format}]}
        return flows.run(recipe, store=str(tmp_path)).uri

    images, annotations = data_dir / "coco/val2017", data_dir / "coco/annotations/instances_val2017.json"
    yolo = convert({"kind": "coco", "uri": images, "annotations": annotations, "split": "val"}, "yolo")
    coco = Path(convert({"kind": "yolo", "uri": f"{yolo}/yolo/data.yaml"}, "coco"), "coco")

    before = objects_by_picture(annotations, images)
    after = objects_by_picture(coco / "annotations/instances_val.json", coco / "val")
    assert after.keys() == before.keys()
    for picture, objects in before.items():
        assert [name for name, _ in after[picture]] == [name for name, _ in objects]
        np.testing.assert_allclose([box for _, box in after[picture]], [box for _, box in objects], atol=0.01)
    batches = ShardLoader(yolo, split="val", batch_size=16, num_workers=0)
    assert sum(len(batch["id"]) for batch in batches) == len(before)
