"""Aspect-ratio buckets, from shards to batches. test_order.py has the properties of their order."""

import itertools
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from shardmill.errors import InputError
from shardmill.images import decode
from shardmill.loaders import Augment
from support.loading import ids_of, pixels_of, small_loader
from support.masks import classes_shown, file_of, scene
from support.pictures import encoded, picture
from support.versions import publish, sample_id

WIDE, SQUARE, TALL = BUCKETS = [(16, 32), (24, 24), (32, 16)]
# Each picture's width and height, and its bucket.
KINDS = [((64, 32), WIDE), ((40, 80), TALL), ((48, 48), SQUARE), ((90, 40), WIDE), ((50, 56), SQUARE)]
COUNT = 42


def photos():
    return [
        {"data": encoded(picture(n, KINDS[n % 5][0])), "label": "cat" if n % 3 else "dog"}
        | {"captions": [f"photo {n}"], "user.number": n}
        for n in range(COUNT)
    ]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return publish(tmp_path_factory.mktemp("store"), photos()).uri


def bucketed(uri, **options):
    return small_loader(uri, **{"buckets": BUCKETS, "dtype": torch.uint8} | options)


def test_each_picture_comes_once_in_its_buckets_shape_with_its_notes(mixed):
    loader = bucketed(mixed, columns=["number"], num_workers=1)
    batches, samples = list(loader), photos()
    assert len(batches) == len(loader) == 3 + 2 + 2
    assert sorted(ids_of(batches)) == sorted(map(sample_id, range(COUNT)))
    for batch in batches:
        for row, number in enumerate(batch["number"].tolist()):
            size, shape = KINDS[number % 5]
            assert (batch["image"].shape[1:], batch["captions"][row]) == ((3, *shape), [f"photo {number}"])
            if size[0] * shape[0] == size[1] * shape[1]:
                whole = np.asarray(decode(samples[number]["data"]).resize(shape[::-1], Image.BILINEAR))
                assert np.abs(batch["image"][row].permute(1, 2, 0).numpy() - whole.astype(int)).max() <= 3


def test_normalised_batches_of_several_shapes_may_be_kept(mixed):
    raw = bucketed(mixed)
    floats = bucketed(mixed, dtype=torch.float32, mean=[0.5] * 3, std=[0.5] * 3)
    kept = [batch["image"] for batch in itertools.islice(floats, 0, None, 2)]
    for found, batch in zip(kept, itertools.islice(raw, 0, None, 2), strict=True):
        torch.testing.assert_close(found, batch["image"] / 127.5 - 1)


def steps_of(loaders, count=None):
    """Each step's one shape, and its samples with their pixels."""
    steps = []
    for step in zip(*(list(itertools.islice(loader, count)) for loader in loaders), strict=True):
        (shape,) = {batch["image"].shape[2:] for batch in step}
        own = [batch for batch in step if not batch["repeated"].any()]
        pixels = [image.numpy().tobytes() for batch in own for image in batch["image"]]
        steps.append((shape, sorted(zip(ids_of(own), pixels, strict=True))))
    return steps


@pytest.mark.parametrize(
    ("before", "after", "stop", "options"),
    [
        (1, 6, 3, {"augment": True}),
        (3, 2, 4, {"weights": "balanced", "augment": True}),
        (2, 3, 1, {"where": "number > 4", "drop_last": True, "fit": "pad"}),
        (6, 1, 6, {"shuffle": False}),
    ],
)
def test_a_state_resumes_exactly_at_another_world_size(mixed, before, after, stop, options):
    first, second, whole = (
        [bucketed(mixed, batch_size=6 // size, rank=rank, world_size=size, **options) for rank in range(size)]
        for size in (before, after, 1)
    )
    done = steps_of(first, stop)
    (state,) = {json.dumps(loader.state_dict()) for loader in first}
    for loader in second:
        loader.load_state_dict(json.loads(state))
    assert done + steps_of(second) == steps_of(whole)
    assert steps_of(second) == (following := steps_of(whole))
    assert len(following) == len(whole[0]) == len(second[0])


def test_a_state_from_the_last_batch_goes_on_to_the_next_epoch(mixed):
    loader, resumed = bucketed(mixed), bucketed(mixed, buckets=np.array(BUCKETS[::-1]))
    list(itertools.islice(loader, len(loader)))
    resumed.load_state_dict(loader.state_dict())
    assert ids_of(resumed) == ids_of(loader) != []


@pytest.mark.parametrize(
    ("saved", "ours", "message"),
    [
        (BUCKETS, None, r"buckets \[\(16, 32\), .*this loader has None; give the loader the same `buckets`"),
        (None, BUCKETS, r"buckets None, but this loader has \[\(16, 32\)"),
        ([WIDE], [TALL], r"\[\(16, 32\)\], but this loader has \[\(32, 16\)\]"),
    ],
)
def test_a_state_of_other_buckets_is_refused(mixed, saved, ours, message):
    with pytest.raises(InputError, match=message):
        bucketed(mixed, buckets=ours).load_state_dict(bucketed(mixed, buckets=saved).state_dict())


def test_a_broken_state_is_refused(mixed):
    loader = bucketed(mixed)
    next(iter(loader))
    whole = loader.state_dict()
    odd = [
        None,
        3,
        "ab",
        [],
        [0],
        [[16, 32, 1]],
        [-1, 9, 0],
        [8.0, 0, 0],
        [[16, True]],
        [9, 0, 0],
        np.zeros(3),
    ]
    changes = [{name: value} for name in ("buckets", "bucket_positions") for value in odd]
    for change in [*changes, {"position": 30, "bucket_positions": [0, 0, 30]}]:
        with pytest.raises(InputError, match="The state"):
            loader.load_state_dict(whole | change)
        assert loader.state_dict() == whole
    # This is all that a release without buckets reads of it.
    with pytest.raises(InputError, match="selection"):
        small_loader(mixed).load_state_dict({name: whole[name] for name in whole if "bucket" not in name})


@pytest.mark.parametrize("fit", ["crop", "pad"])
@pytest.mark.parametrize("augment", [False, Augment((0.5, 1), (1, 1))])
def test_boxes_and_masks_follow_their_pictures_and_nothing_is_stretched(tmp_path, fit, augment):
    samples = []
    for number, size in enumerate([(150, 64), (64, 150), (90, 80)] * 3):
        image, mask = (Image.fromarray(np.asarray(one)).resize(size, Image.NEAREST) for one in scene(number))
        box = {"label": "cat", "bbox": [size[0] / 2 - 4, size[1] / 2 - 4, 8.0, 8.0]}
        samples.append({"data": file_of(image), "mask": file_of(mask), "objects": [box]})
    shapes = [(48, 96), (64, 64), (96, 48)]
    batches = list(bucketed(publish(tmp_path, samples).uri, buckets=shapes, fit=fit, augment=augment))
    assert sorted(batch["mask"].shape[1:] for batch in batches) == shapes
    for batch in batches:
        for image, mask, boxes in zip(batch["image"], batch["mask"].numpy(), batch["boxes"], strict=True):
            assert (classes_shown(image) == mask)[mask != 255].mean() > 0.95
            ((left, top, right, bottom),) = boxes.tolist()
            assert right - left == pytest.approx(bottom - top, rel=0.04)


def test_a_dataset_of_the_first_release_loads_in_buckets(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "release/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    dataset = tmp_path / "store/datasets/shapes"
    assert pixels_of(bucketed(dataset)) == pixels_of(
        bucketed(dataset, buckets=None, image_size=24, augment=False)
    )


def test_drop_last_warns_of_a_bucket_that_never_comes(mixed, caplog):
    assert {batch["image"].shape[2:] for batch in bucketed(mixed, batch_size=10, drop_last=True)} == {
        WIDE,
        SQUARE,
    }
    assert "fewer than 10 samples never comes: (32, 16) has 9." in caplog.text


def test_s3_gives_what_a_disk_gives(mixed, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path))
    found = pixels_of(bucketed(publish(bucket, photos()).uri))
    assert list(found.items()) == list(pixels_of(bucketed(mixed)).items())
    # Every piece was read ahead: a record that misses the cache leaves none.
    assert len(list(tmp_path.glob("shards/pieces/*"))) == COUNT


@pytest.mark.parametrize(
    "buckets", [[], (448, 576), [512], [(0, 8)], [(8, 8, 3)], [(8.0, 8)], ["ab"], "448x576", 512, [{8, 9}]]
)
def test_bad_buckets_are_named(mixed, buckets):
    with pytest.raises(InputError, match=r"buckets is .*\(height, width\)"):
        bucketed(mixed, buckets=buckets)


def test_a_transform_is_refused(mixed):
    with pytest.raises(InputError, match="buckets has no effect with a transform"):
        bucketed(mixed, transform=np.asarray)
