"""Originals outlive releases: URLs rot, so what is stored must never need its URL again."""

import hashlib
import json
import shutil
import time
import zlib

import pyarrow as pa
import pytest

from shardmill import ingest
from shardmill.ingest import failures, indexes
from shardmill.samples.pixels import read_images
from shardmill.store.files import redact
from shardmill.store.tables import to_parquet
from support.ingesting import run_ingest
from support.pictures import encoded, picture
from support.web import Reply

PHOTO = encoded(picture(1))
LARGE = encoded(picture(2, (300, 200)))
SHRUNK = encoded(picture(2, (150, 100)))
PAGE = b"<html>Back soon"


def signed(path, night):
    return f"{path}?X-Amz-Date={night}&X-Amz-Signature=secret{night}"


def write_format_1(store, url, outcome, resize=None, received=None):
    """One row as the first release wrote it. `outcome` is an image or a reason."""
    data = outcome if isinstance(outcome, bytes) else b""
    row = {
        "key": hashlib.blake2b(f"{url}\0{resize}".encode(), digest_size=16).hexdigest(),
        "reason": None if data else outcome,
        "again": False,
        **dict.fromkeys(["allow_private", "obey_robots", "max_bytes", "refused_by"]),
        "original": {"offset": 0, "length": len(data), "crc": zlib.crc32(data)} if data else None,
        "sha256": hashlib.sha256(data).hexdigest() if data else None,
        "received": received or len(data) or None,
    }
    name = f"originals/packs/1/{time.time_ns():020d}-00000000"
    if data:
        store.write(f"{name}.pack", data)
    index = pa.Table.from_pylist([row], metadata={"pack_bytes": str(len(data))})
    store.write(f"{name}.index.parquet", to_parquet(index))
    return name


def publish_format_1(store, segment, resize, rows):
    """A latest version with as much as the first release recorded of its downloads."""
    table, folder = to_parquet(pa.Table.from_pylist(rows)), f"datasets/old/{'0' * 16}"
    manifest = {
        "format_version": 1,
        "name": "old",
        "version": "0" * 16,
        "classes": [],
        "categories": [],
        **{key: {} for key in ("counts", "splits", "sources", "outputs")},
        "files": {"samples.parquet": {"sha256": hashlib.sha256(table).hexdigest(), "bytes": len(table)}},
        "recipe": {"download": {"resize": resize}},
    }
    record = {"listed_at": 1, "uses": [segment], "classes": [], "sources": {}}
    store.write(f"{folder}/samples.parquet", table)
    store.write(f"{folder}/dataset.json", json.dumps(manifest).encode())
    store.write("datasets/old/latest", b"0" * 16)
    store.write(f"records/old/{'0' * 16}.json", json.dumps(record).encode())


def heights(table):
    return table["height"].to_pylist()


def test_originals_of_format_1_are_read(site, store):
    """If this fails, stores in use would lose their downloads: change the code, not the test."""
    write_format_1(store, "https://gone.invalid/a.jpg", PHOTO)
    table, _ = run_ingest(["https://gone.invalid/a.jpg"], store)
    assert table["status"].to_pylist() == ["kept"] and list(read_images(table)) == [PHOTO]


def test_a_signed_url_of_format_1_is_found_then_and_under_later_signatures(get, site, store):
    write_format_1(store, site.url(signed("/a", 1)), PHOTO)
    for night in (1, 2):
        assert list(read_images(get(paths=[signed("/a", night)]))) == [PHOTO]
    assert site.requests == []


@pytest.mark.parametrize("night", [1, 2])
def test_a_shrunk_original_of_format_1_is_found_through_its_version(get, site, store, night):
    url = site.url(signed("/a", 1))
    segment = write_format_1(store, url, SHRUNK, resize=100, received=len(LARGE))
    row = {"source": redact(url), "sha256": hashlib.sha256(SHRUNK).hexdigest(), "width": 150, "height": 100}
    publish_format_1(store, segment, 100, [row])
    assert heights(get(paths=[signed("/a", night)], resize=50)) == [50] and site.requests == []
    shutil.rmtree(store.uri("records"))
    assert heights(get(paths=[signed("/a", 3)], resize=80)) == [80] and site.requests == []
    assert heights(get(paths=[signed("/a", 3)])) == [100] and len(site.asked()) == 1


@pytest.mark.parametrize("reply", [Reply(status=404), PHOTO, LARGE], ids=["dead", "same", "another"])
def test_a_url_of_format_1_with_its_sites_own_token_keeps_its_download(get, site, store, reply):
    first, *later = (f"/a.jpg?token=secret{night}" for night in range(4))
    segment = write_format_1(store, site.url(first), PHOTO)
    row = {"source": redact(site.url(first)), "sha256": hashlib.sha256(PHOTO).hexdigest()}
    publish_format_1(store, segment, None, [row | {"width": 64, "height": 48}])
    before = store.list("originals")
    assert list(read_images(get(paths=[first]))) == [PHOTO]
    assert site.requests == [] and store.list("originals") == before
    for path in later:
        assert list(read_images(get({path: reply}, [path]))) == [LARGE if reply is LARGE else PHOTO]
    assert len(indexes.originals(store).rows()) == 2
    assert list(read_images(get(paths=[first]))) == [PHOTO]


def test_a_url_that_is_signed_again_is_not_downloaded_or_stored_again(get, site, store):
    get({signed("/a", 1): PHOTO})
    before = store.list("originals")
    assert list(read_images(get(paths=[signed("/a", 2)]))) == [PHOTO]
    assert site.requests == [] and store.list("originals") == before


def test_urls_that_differ_in_more_than_a_signature_keep_their_own_images(get):
    forms = ["/get?key={}.jpg", "/get?token={}", "/image.jpg?token={}", signed("/a", 1) + "&versionId={}"]
    pages = {form.format(n): encoded(picture([place, n])) for place, form in enumerate(forms) for n in (0, 1)}
    assert list(read_images(get(pages))) == list(pages.values())


def test_a_failure_is_retried_under_a_new_signature(get, site):
    get({signed("/a", 1): Reply(status=400), signed("/a", 2): PHOTO}, [signed("/a", 1)])
    assert heights(get(paths=[signed("/a", 1)])) == [None] and site.asked() == []
    assert heights(get(paths=[signed("/a", 1), signed("/a", 2)])) == [48, 48]


@pytest.mark.parametrize(
    "refusal", [Reply(status=403), PAGE, Reply(PAGE, headers={"X-Robots-Tag": "noindex"})]
)
def test_a_refusal_that_may_lift_is_retried_for_some_days(get, site, monkeypatch, refusal):
    get({"/back": refusal, "/never": refusal, "/gone": Reply(status=404)})
    assert heights(get({"/back": PHOTO})) == [48, None, None] and sorted(site.asked()) == ["/back", "/never"]
    later = time.time() + failures.RETRY_DAYS * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    for asked in (["/never"], []):
        get()
        assert site.asked() == asked


def test_refusals_of_format_1_are_retried(get, site, store):
    reasons = [
        "HTTP 403 Forbidden",
        "does not decode: it is a web page or XML, not an image",
        "HTTP 410 Gone",
    ]
    for number, reason in enumerate(reasons):
        write_format_1(store, site.url(f"/{number}"), reason)
    assert heights(get({f"/{number}": PHOTO for number in range(3)})) == [48, 48, None]


def test_a_new_size_is_made_from_the_largest_original(get, site, store, tmp_path):
    get({"/large": LARGE, "/small": PHOTO})
    for resize in (40, 100):
        table = get(resize=resize)
        assert site.requests == [] and heights(table) == [resize, min(resize, 48)]
    assert ingest.originals_of(store, sha256s=[table["sha256"][0].as_py()]).num_rows == 3
    shutil.rmtree(store.url)
    assert get(resize=100)["sha256"] == table["sha256"]


def test_a_smaller_original_stands_in_until_the_url_answers(get, site):
    get({"/down": LARGE, "/dead": LARGE, "/small": PHOTO}, resize=50)
    assert heights(get({"/down": Reply(status=503), "/dead": Reply(status=404)}, resize=100)) == [50, 50, 48]
    assert heights(get({"/down": LARGE}, resize=100)) == [100, 50, 48] and site.asked() == ["/down"]


def test_an_opt_out_or_new_bytes_hold_at_every_size(get):
    get({"/a": LARGE, "/b": LARGE})
    get({"/a": Reply(LARGE, headers={"X-Robots-Tag": "noai"}), "/b": PHOTO}, resize=100, refresh=True)
    assert heights(get(resize=60)) == [None, 48]


def test_a_corrupt_original_is_no_source_for_a_new_size(get, site, store):
    pack = get({"/a": LARGE})["uri"][0].as_py()
    with open(pack, "r+b") as file:
        file.write(b"damage")
    assert heights(get(resize=100)) == [100] and site.asked() == ["/a"]


def test_refresh_keeps_originals_whose_urls_give_a_parking_page_or_a_placeholder(get, store):
    photos = {f"/{number}": encoded(picture(10 + number)) for number in range(4)}
    get(photos)
    shutil.rmtree(store.uri("cache"))
    rot = dict.fromkeys(photos, PHOTO) | {"/3": Reply(PAGE, headers={"X-Robots-Tag": "noindex"})}
    assert list(read_images(get(rot, refresh=True))) == list(photos.values())


def test_invalidating_a_sound_original_needs_no_url(get, site, store):
    ingest.invalidate(get({"/a": PHOTO}), store)
    assert list(read_images(get({"/a": Reply(status=404)}))) == [PHOTO] and site.requests == []


def test_a_new_decoder_asks_only_for_what_the_old_one_refused(get, site, monkeypatch):
    get({"/a": PHOTO, "/new-format": [PHOTO[:3] + b"unknown so far", PHOTO]}, ["/a", "/new-format", "/gone"])
    monkeypatch.setattr(indexes, "VERSION", indexes.VERSION + 1)
    table = get(paths=["/a", "/new-format", "/gone"])
    assert table["status"].to_pylist() == ["kept", "kept", "failed"]
    assert site.asked() == ["/new-format"]
