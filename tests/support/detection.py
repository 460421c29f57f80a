"""Small COCO and VOC folders, and configurations for the detection loader."""

import json
from types import SimpleNamespace

from support.pictures import picture

CATEGORIES = [{"id": 18, "name": "dog"}, {"id": 2, "name": "cat"}]


def box(image_id, bbox, category_id=18, **fields):
    x, y, w, h = bbox
    outline = [[x, y, x + w, y, x + w, y + h, x, y + h]]
    return {
        "image_id": image_id,
        "category_id": category_id,
        "bbox": bbox,
        "segmentation": outline,
        "iscrowd": 0,
    } | fields


def coco_folder(root, sizes, annotations=None, categories=CATEGORIES):
    """Write `images/<id>.png` for each id's (width, height) and `instances.json`. By default, a box each."""
    (root / "images").mkdir(parents=True)
    for id, size in sizes.items():
        picture(id, size).save(root / "images" / f"{id}.png")
    if annotations is None:
        annotations = [box(id, [2, 3, 10, 8]) for id in sizes]
    document = {
        "images": [
            {"id": id, "file_name": f"{id}.png", "width": w, "height": h} for id, (w, h) in sizes.items()
        ],
        "annotations": [{"id": number} | one for number, one in enumerate(annotations, 1)],
        "categories": categories,
    }
    (root / "instances.json").write_text(json.dumps(document))
    return root / "images", root / "instances.json"


def config(
    images, annotations, *, train_batch=2, test_batch=2, iterations=6, workers=0, divisible=0, **inputs
):
    places = {"TRAIN_INPUT_DIR": images, "VAL_INPUT_DIR": images}
    places |= {"TRAIN_ANNO_DIR": annotations, "VAL_ANNO_DIR": annotations}
    sizes = {"MIN_SIZE_TRAIN": [24], "MIN_SIZE_TEST": 24, "MAX_SIZE_TRAIN": 48, "MAX_SIZE_TEST": 48}
    return SimpleNamespace(
        INPUT=SimpleNamespace(**{name: str(place) for name, place in places.items()} | sizes | inputs),
        DATALOADER=SimpleNamespace(NUM_WORKERS=workers, SIZE_DIVISIBILITY=divisible),
        SOLVER=SimpleNamespace(IMS_PER_BATCH=train_batch, MAX_ITER=iterations),
        TEST=SimpleNamespace(IMS_PER_BATCH=test_batch),
    )
