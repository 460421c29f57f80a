import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from shardmill import ingest
from shardmill.errors import ShardmillError
from shardmill.images import decode
from shardmill.ingest.screening import fingerprint_of
from shardmill.samples.objects import displayed_objects
from shardmill.samples.schema import INGESTED, OBJECTS, with_columns
from shardmill.store import tombstones
from shardmill.store.fingerprints import same_picture
from shardmill.store.tombstones import FORGOTTEN, Tombstones
from support.ingesting import listed, run_ingest
from support.pictures import encoded, picture
from support.web import Reply

PICTURE = picture(1, (320, 240))
PHOTO, OTHER = encoded(PICTURE, quality=95), encoded(picture(2))
COPIES = [PHOTO, encoded(PICTURE, "PNG"), encoded(PICTURE.resize((120, 90)), quality=50)]


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def packed(store):
    return b"".join(path.read_bytes() for path in Path(store.url).rglob("*.pack"))


@pytest.mark.parametrize("resize", [None, 40])
def test_nothing_is_stored_of_a_forgotten_image_or_its_copies(site, store, tmp_path, resize):
    tombstones.add(store, Tombstones.of([sha256(PHOTO)], pictures=[fingerprint_of(PHOTO)]))
    for number, data in enumerate(COPIES):
        site.pages[f"/{number}"] = data
        (tmp_path / str(number)).write_bytes(data)
    samples = listed([*map(site.url, site.pages), *(tmp_path / str(number) for number in range(3))])
    samples = with_columns(samples, {"captions": [["Jo at home"]] * 6, "user.vector": [[0.5]] * 6})
    for computed in (6, 0):
        table, count = run_ingest(samples, store, allow_private=True, resize=resize)
        assert set(zip(table["status"].to_pylist(), table["reason"].to_pylist(), strict=True)) == {
            ("filtered", FORGOTTEN)
        }
        assert all(table[name].null_count == 6 for name in [*INGESTED.names, "captions", "user.vector"])
        assert count == computed and packed(store) == b""


def test_a_forgotten_url_is_not_requested_under_any_signature_or_size(get, site, store):
    get({"/a?X-Amz-Signature=1": PHOTO, "/b": OTHER}, resize=100)
    rows = ingest.originals_of(store, urls=[site.url("/a?X-Amz-Signature=***")])
    tombstones.add(store, Tombstones.of(url_keys=rows["url"].to_pylist()))
    table = get(paths=["/a?X-Amz-Signature=2", "/b"], refresh=True)
    assert table["status"].to_pylist() == ["filtered", "kept"] and site.asked() == ["/b"]


def test_an_image_that_is_still_stored_is_left_out_at_any_size(get, store):
    get({"/a": PHOTO, "/b": OTHER})
    tombstones.add(store, Tombstones.of([sha256(PHOTO)]))
    for resize in (None, 100):
        table = get({"/a": Reply(status=404)}, resize=resize)
        assert table["image"].to_pylist() == [None, 0] and table["reason"].to_pylist() == [FORGOTTEN, None]


def test_a_forgotten_image_has_no_objects_to_publish(get, store):
    tombstones.add(store, Tombstones.of([sha256(PHOTO)]))
    table = get({"/a": PHOTO, "/b": OTHER})
    ids = table["id"].to_pylist()
    objects = pa.Table.from_pylist([{"id": id, "label": "x", "bbox": [1, 1, 5, 5]} for id in ids], OBJECTS)
    assert displayed_objects(objects, table)["id"].to_pylist() == ids[1:]


def test_a_corrupt_tombstone_stops_the_run(store):
    tombstones.add(store, Tombstones.of(["0" * 64]))
    (path,) = store.list("tombstones")
    store.write(path, b"rubbish")
    with pytest.raises(ShardmillError, match="is corrupt"):
        run_ingest([], store)


def form(amount):
    page = Image.new("RGB", (400, 520), "white")
    pen = ImageDraw.Draw(page)
    for line in range(10):
        pen.text(
            (30, 40 + 40 * line),
            f"Item {line} of the usual order {amount if line == 4 else '10.00':>40}",
            "black",
        )
    return encoded(page, quality=90)


def test_documents_that_differ_in_one_amount_are_not_copies():
    gone = Tombstones.of(pictures=[fingerprint_of(form("17.25"))])
    assert gone.matches(fingerprint_of(encoded(decode(form("17.25")).resize((300, 390)), quality=60)))
    assert not gone.matches(fingerprint_of(form("86.90")))


@settings(max_examples=15)
@given(st.integers(0, 10_000), st.integers(40, 95), st.floats(0.3, 1.5), st.integers(0, 300))
def test_a_copy_matches_and_a_frame_with_a_small_figure_does_not(seed, quality, scale, x):
    scene = picture(seed, (320, 240))
    copy = encoded(scene.resize((int(320 * scale), int(240 * scale))), quality=quality)
    frame, box = scene.copy(), (x, 100, x + 6, 112)
    frame.paste("black" if scene.convert("L").getpixel(box[:2]) > 128 else "white", box)
    own = fingerprint_of(encoded(scene, "PNG"))
    assert same_picture(own, fingerprint_of(copy))
    assert not same_picture(own, fingerprint_of(encoded(frame, quality=90)))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_two_shots_of_a_still_scene_are_not_copies_and_saving_one_again_is(format):
    noise = np.random.default_rng(0).normal(0, 2, (2, 240, 320, 3))
    shots = (Image.fromarray((np.asarray(PICTURE) + each).clip(0, 255).astype(np.uint8)) for each in noise)
    first, second = (encoded(shot, format, quality=85) for shot in shots)
    gone = Tombstones.of(pictures=[fingerprint_of(first)])
    assert not gone.matches(fingerprint_of(second))
    assert gone.matches(fingerprint_of(encoded(decode(first), format, quality=85, compress_level=1)))


def night_shot(seed, x=None, divisor=8, lamp=False):
    shot = np.asarray(picture(seed, (640, 480))) / divisor + 12
    if x is not None:
        shot[200:212, x : x + 6] -= 10
    if lamp:
        shot[:60, :80] = 250
    return Image.fromarray(shot.round().astype(np.uint8))


def pencilled(word):
    page = Image.new("RGB", (400, 520), (245, 245, 245))
    ImageDraw.Draw(page).text((40, 40), word, (215, 215, 215))
    return page


FAINT_PAIRS = {
    "a figure has moved": (night_shot(1, 100), night_shot(1, 300)),
    "and there is a lamp": (night_shot(1, 100, lamp=True), night_shot(1, 300, lamp=True)),
    "two scenes": (night_shot(1, divisor=64), night_shot(2, divisor=64)),
    "two words": (pencilled("Monday"), pencilled("Friday")),
    "a word and none": (pencilled("Monday"), pencilled("")),
    "two greys": (Image.new("RGB", (400, 520), (10,) * 3), Image.new("RGB", (400, 520), (18,) * 3)),
}


@pytest.mark.parametrize("pair", FAINT_PAIRS)
def test_faint_pictures_that_differ_are_not_copies_however_they_are_saved(pair):
    def forms(shot):
        half = shot.reduce(2)
        files = encoded(shot), encoded(shot, quality=92), encoded(shot, "PNG"), encoded(half, quality=92)
        return list(map(fingerprint_of, files))

    first, second = map(forms, FAINT_PAIRS[pair])
    assert not any(same_picture(one, other) for one in first for other in second)
    copy = decode(encoded(FAINT_PAIRS[pair][0]))
    for again in (encoded(copy), encoded(copy, "PNG"), encoded(copy, quality=98)):
        assert same_picture(first[0], fingerprint_of(again))


def test_the_fingerprint_is_a_stored_format():
    """If this fails, stores in use would take forgotten images in again: change the code, not the test."""
    ramps = Image.frombytes("RGB", (128, 128), bytes(n * n % 251 for n in range(3 * 128 * 128)))
    assert sha256(fingerprint_of(encoded(ramps, "PNG")).sums[-1])[:16] == "765758808cd35fc7"
