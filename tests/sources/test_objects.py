import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pycocotools import mask as rle

from shardmill.samples.objects import displayed_objects, objects_of, scale_objects
from shardmill.samples.schema import OBJECTS

WIDTH, HEIGHT = 40, 24


def rectangle(id, x, y, width, height):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    mask[y : y + height, x : x + width] = 1
    record = {
        "id": id,
        "bbox": [x, y, width, height],
        "area": width * height,
        "polygons": [[x, y, x + width, y, x + width, y + height, x, y + height]],
        "rle": rle.encode(mask)["counts"].decode(),
        "keypoints": [0, 0, 0, x + width / 2, y + height / 2, 2],
    }
    return record, mask


def sample(id, size, orientation=1, drawn=(WIDTH, HEIGHT), status="kept"):
    sides = dict(zip(("width", "height", "drawn_width", "drawn_height"), (*size, *drawn), strict=True))
    return {"id": id, "status": status, "orientation": orientation, **sides}


def assert_covers(record, mask):
    height, width = mask.shape
    ys, xs = np.nonzero(mask)
    box = [xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1]
    assert (record["bbox"], record["area"]) == (pytest.approx(box), pytest.approx(mask.sum()))
    assert record["keypoints"] == pytest.approx([0, 0, 0, xs.mean() + 0.5, ys.mean() + 0.5, 2])
    assert record["rle"] == rle.encode(np.asfortranarray(mask))["counts"].decode()
    assert rle.frPyObjects(record["polygons"], height, width)[0]["counts"].decode() == record["rle"]


@given(st.integers(5, 8), st.integers(0, 19), st.integers(0, 11), st.integers(1, 20), st.integers(1, 12))
def test_objects_drawn_on_the_stored_pixels_turn_with_the_picture(orientation, x, y, width, height):
    record, mask = rectangle("a", x, y, width, height)
    image = Image.fromarray(mask)
    image.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(image)
    samples = pa.Table.from_pylist([sample("a", upright.size, orientation)])
    (turned,) = displayed_objects(pa.Table.from_pylist([record], OBJECTS), samples).to_pylist()
    assert_covers(turned, np.asarray(upright))


def test_upright_objects_stay_and_those_of_failed_samples_go():
    objects = pa.Table.from_pylist(
        [rectangle(id, 1, 2, 3, 4)[0] for id in ("failed", "big", "upright", "no frame")], OBJECTS
    )
    samples = [
        sample("no frame", (WIDTH, HEIGHT), 6, drawn=(None, None)),
        sample("upright", (WIDTH, HEIGHT), 6),
        sample("failed", (None, None), None, status="failed"),
        sample("big", (2 * WIDTH, 2 * HEIGHT)),
    ]
    shown = displayed_objects(objects, pa.Table.from_pylist(samples))
    assert shown.slice(1) == objects.slice(2)
    assert_covers(shown.to_pylist()[0], np.kron(rectangle("", 1, 2, 3, 4)[1], np.ones((2, 2), np.uint8)))


def test_a_resize_scales_each_axis_and_leaves_absent_shapes_absent():
    record, mask = rectangle("a", 4, 6, 8, 2)
    objects = pa.Table.from_pylist([{"id": "other"}, {"id": "a", "bbox": [2, 2, 2, 2]}, record], OBJECTS)
    samples = pa.Table.from_pylist([sample("a", (WIDTH, HEIGHT))])
    bare, full = scale_objects(objects, samples, [WIDTH // 2], [HEIGHT * 3]).to_pylist()
    assert bare == dict.fromkeys(OBJECTS.names) | {"id": "a", "bbox": [1, 6, 1, 6]}
    assert_covers(full, mask[:, ::2].repeat(3, axis=0))
    assert objects_of(objects, samples) == objects.slice(1)
    assert not len(scale_objects(objects, samples.slice(0, 0), [], []))
