from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image, ImageDraw

from shardmill.errors import InputError
from shardmill.formats import read_kept
from support.sources import listed, rows
from support.versions import labelled, publish, sample_id

BOX = {"label": "no", "bbox": [8.0, 12.0, 32.0, 24.0]}
PARTS = [[2, 2, 10, 2, 10, 10, 2, 10], [30, 20, 40, 20, 40, 30]]


def written(tmp_path, *objects, **options):
    samples = labelled(2, ["cat"]) + labelled(1, ["cat"], split="val", start=2)
    samples[0] |= {"objects": list(objects), "repeat": 2}
    version = publish(tmp_path, samples, [{"format": "yolo", **options}])
    lines = Path(version.uri, f"yolo/labels/train/{sample_id(0)}.txt").read_text().splitlines()
    return version, [list(map(float, line.split())) for line in lines]


def test_the_layout_is_ultralytics(tmp_path):
    over_the_edge = {"label": "cat", "bbox": [-8.0, 24.0, 24.0, 48.0], "iscrowd": True}
    version, lines = written(tmp_path, BOX, over_the_edge, resize=24)
    folder = Path(version.uri, "yolo")
    assert lines == [[1, 0.375, 0.5, 0.5, 0.5], [0, 0.125, 0.75, 0.25, 0.5]]
    assert yaml.safe_load((folder / "data.yaml").read_text()) == {
        "train": "images/train",
        "val": "images/val",
        "nc": 2,
        "names": {0: "cat", 1: "no"},
    }
    images, labels = (
        {(path.parent.name, path.stem) for path in folder.glob(f"{kind}/*/*")}
        for kind in ("images", "labels")
    )
    assert images == labels and len(images) == 4
    assert (folder / f"labels/val/{sample_id(2)}.txt").read_bytes() == b""
    assert (
        next(read_kept(version, [sample_id(2)])) == (folder / f"images/val/{sample_id(2)}.jpg").read_bytes()
    )
    assert written(tmp_path, BOX, over_the_edge, crowds=False)[1] == lines[:1]


def test_an_objects_parts_become_one_polygon(tmp_path):
    def drawn(*polygons):
        canvas = Image.new("1", (640, 480))
        for polygon in polygons:
            ImageDraw.Draw(canvas).polygon(np.rint(np.multiply(polygon, 10)).ravel().tolist(), 1)
        return np.asarray(canvas)

    _, (joined, box) = written(tmp_path, BOX | {"polygons": PARTS}, BOX)
    ours, theirs = drawn(np.reshape(joined[1:], (-1, 2)) * (64, 48)), drawn(*PARTS)
    assert (ours != theirs).sum() < 0.03 * theirs.sum()
    assert box[1:] == [0.125, 0.25, 0.625, 0.25, 0.625, 0.75, 0.125, 0.75]
    assert len(written(tmp_path, BOX | {"polygons": PARTS}, shapes="boxes")[1][0]) == 5


def test_a_dataset_without_objects_is_refused(tmp_path):
    with pytest.raises(InputError, match="needs boxes or polygons"):
        written(tmp_path)


def test_a_published_dataset_is_a_source(tmp_path):
    version, _ = written(tmp_path, BOX)
    listing = listed(tmp_path / "other", {"kind": "yolo", "uri": str(Path(version.uri).parent)})
    assert listing.classes == version.classes and sorted(rows(listing, "split")) == ["train"] * 3 + ["val"]
