import email.utils
import gc
import gzip
import shutil
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill import __version__, ingest
from shardmill.images import probe
from shardmill.recipe.stages import Download
from shardmill.samples.pixels import ImagesChangedError, read_images
from shardmill.store.objects import Store
from shardmill.store.tables import from_parquet
from support.ingesting import listed, run_ingest
from support.pictures import encoded, picture
from support.web import Reply, redirect

PHOTOS = [encoded(picture(seed)) for seed in range(24)]
PHOTO = PHOTOS[0]


def reasons(table):
    return table["reason"].to_pylist()


def numbered(count, delay=0):
    return {f"/{number}.jpg": Reply(PHOTOS[number], delay=delay) for number in range(count)}


def test_downloads_land_in_one_pack_over_reused_connections(get, site, store):
    table = get(numbered(20), per_host=2)
    assert list(read_images(table)) == PHOTOS[:20]
    (pack,) = set(table["uri"].to_pylist())
    assert store.path_of(pack).startswith("originals/")
    assert len({request.client_port for request in site.requests}) <= 3
    assert site.requests[-1].headers["User-Agent"].startswith(f"shardmill/{__version__} ")


def test_the_garbage_collector_is_left_as_it_was(get):
    before = gc.get_threshold()
    gc.set_threshold(701, 11, 12)
    try:
        get({"/a": PHOTO})
        assert gc.get_threshold() == (701, 11, 12)
    finally:
        gc.set_threshold(*before)


def test_a_url_listed_twice_is_fetched_once(get, site):
    assert get({"/a": PHOTO}, ["/a", "/a"])["image"].to_pylist() == [0, 0]
    assert site.asked() == ["/a"]


def test_every_url_ends_as_a_row_and_only_transient_failures_are_tried_again(get, site):
    pages = {
        "/fine": PHOTO,
        "/gone": Reply(status=404),
        "/page": b"<!DOCTYPE html><p>Sorry",
        "/empty": b"",
        "/loop": redirect("/loop"),
        "/file": redirect("file:///photo.jpg"),
        "/flaky": [Reply(status=500), Reply(status=429), PHOTO],
        "/down": Reply(status=503),
        "/cut": Reply(lambda: [PHOTO[:100]], headers={"Content-Length": len(PHOTO)}),
    }
    found = dict(zip(pages, reasons(get(pages)), strict=True))
    assert found == {
        "/fine": None,
        "/gone": "HTTP 404 Not Found",
        "/page": "does not decode: it is a web page or XML, not an image",
        "/empty": "does not decode: the file is empty",
        "/loop": "redirects more than 10 times",
        "/file": "redirects to something that is not a web address",
        "/flaky": None,
        "/down": "HTTP 503 Service Unavailable",
        "/cut": "the connection broke before the whole answer came",
    }
    assert [site.asked().count(path) for path in ("/gone", "/page", "/flaky", "/down")] == [1, 1, 3, 3]
    assert reasons(get({"/down": PHOTO, "/cut": PHOTO}))[-2:] == [None, None]
    assert sorted(site.asked()) == ["/cut", "/down", "/empty", "/page"]


def test_urls_that_lead_nowhere_fail_by_name(site, store):
    urls = [
        "http://",
        "http://a.test:port/",
        "http://[::1/",
        "http://a b.invalid/",
        site.url("/a", "a.invalid"),
    ]
    found = reasons(run_ingest(urls, store, allow_private=True, obey_robots=False)[0])
    assert found[:3] == ["is not a valid URL"] * 3 and found[3]
    assert found[4] == "the host name does not resolve"


def test_urls_are_sent_as_written_but_for_what_http_forbids(get, site):
    sent = {
        "/a%2Fb/%7E?sig=x%2Fy%3D&b=1,2": "/a%2Fb/%7E?sig=x%2Fy%3D&b=1,2",
        "/é 5%.jpg#top": "/%C3%A9%205%25.jpg",
    }
    site.pages = dict.fromkeys(sent.values(), PHOTO) | {"/d/e": redirect("../f?g=%2F"), "/f?g=%2F": PHOTO}
    assert reasons(get(paths=[*sent, "/d/e"])) == [None] * 3


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_out(get, site, as_date):
    wait = email.utils.formatdate(time.time() + 2, usegmt=True) if as_date else "1"
    due = time.monotonic() + 0.99
    assert reasons(get({"/a": [Reply(status=429, headers={"Retry-After": wait}), PHOTO]})) == [None]
    assert site.requests[-1].time >= due


def test_retry_after_pauses_the_whole_host(get, site):
    get({"/a": [Reply(status=503, headers={"Retry-After": "1"}), PHOTO], "/b": PHOTO}, per_host=1)
    refused, *later = site.requests[1:]
    assert len(later) == 2 and all(request.time >= refused.time + 0.99 for request in later)


def test_a_long_retry_after_is_left_to_a_later_run(get, site):
    assert "429" in reasons(get({"/a": [Reply(status=429, headers={"Retry-After": "3600"}), PHOTO]}))[0]
    assert reasons(get()) == [None]


def test_the_deadline_covers_a_dripping_body_and_all_redirects(get):
    def drip():
        for byte in PHOTO:
            time.sleep(0.05)
            yield bytes([byte])

    pages = {"/drip": Reply(drip), "/1": redirect("/2", 0.3), "/2": Reply(PHOTO, delay=0.3)}
    table = get(pages, ["/drip", "/1"], timeout=0.5, retries=0, obey_robots=False)
    assert reasons(table) == ["timed out after 0.5 s (download.timeout)"] * 2


def test_waiting_for_a_slot_does_not_spend_the_deadline(get):
    pages = numbered(4, delay=0.6)
    urls = [f"/to{path}" for path in pages]
    pages |= {url: redirect(url[3:]) for url in urls}
    assert reasons(get(pages, urls, timeout=1.7, retries=0, per_host=4, connections=1)) == [None] * 4


def test_the_byte_cap_holds_whatever_the_server_says(get, site):
    def endless():
        while True:
            yield bytes(1 << 16)

    padded = PHOTO + bytes(200_000)
    pages = {
        "/stated": padded,
        "/endless": Reply(endless),
        "/bomb": Reply(gzip.compress(bytes(80_000_000), 1), headers={"Content-Encoding": "gzip"}),
        "/zipped": Reply(gzip.compress(PHOTO), headers={"Content-Encoding": "gzip"}),
    }
    get(pages, ["/zipped"])
    tracemalloc.start()
    table = get(max_bytes=100_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reasons(table) == ["is over download.max_bytes, the limit of 100,000 bytes"] * 3 + [None]
    assert peak < 20_000_000

    get(max_bytes=100_000)
    assert site.asked() == []
    assert reasons(get(paths=["/stated"], max_bytes=300_000)) == [None]
    assert "100,000" in reasons(get(paths=["/stated"], max_bytes=100_000))[0]


def test_the_host_limit_is_shared_by_parts_redirects_and_robots(site, store):
    site.pages = numbered(18, delay=0.1) | {"/robots.txt": Reply(delay=0.1)}
    site.pages |= {f"/to/{n}": redirect(site.url(f"/{n}.jpg", "images.test")) for n in range(18)}
    urls = [site.url(f"/{n}.jpg", "images.test") for n in range(12)]
    direct = listed(urls)
    download = Download(allow_private=True, per_host=3)
    plan = ingest.plan(direct, store, download, part_size=100, refresh=False)
    with ThreadPoolExecutor(4) as pool:
        quarters = (plan.rows(plan.parts[0][start::4]) for start in range(4))
        list(pool.map(lambda rows: ingest.ingest_part(rows, store, download, lambda count: None), quarters))
    assert site.peak == 3 and len(site.requests) == 13

    site.peak = 0
    urls = [site.url(f"/to/{n}", f"short{n}.test") for n in range(18)]
    table, _ = run_ingest(urls, store, part_size=2, allow_private=True, per_host=3, obey_robots=False)
    # A redirect, which has no delay, may be counted for an instant beside the three images.
    assert table["reason"].null_count == 18 and 3 <= site.peak <= 4


def test_connections_caps_all_hosts_together(site, store):
    site.pages = numbered(12, delay=0.1)
    urls = [site.url(path, f"host{n}.test") for n, path in enumerate(site.pages)]
    run_ingest(urls, store, part_size=2, allow_private=True, connections=4)
    assert site.peak == 4


@given(st.lists(st.integers(0, 12), max_size=80), st.integers(2, 20))
def test_parts_cover_each_url_once_and_share_no_host(hosts, part_size):
    urls = [f"https://{'me@' * (n % 2)}{'hH'[n % 2]}{host}.test:{n}/{n}" for n, host in enumerate(hosts)]
    plan = ingest.plan(listed(urls), Store("memory://none"), Download(), part_size=part_size, refresh=False)
    assert sorted(row for part in plan.parts for row in part) == list(range(len(urls)))
    by_part = [{hosts[row] for row in part} for part in plan.parts]
    assert sum(map(len, by_part)) == len(set(hosts))
    assert all(len(part) <= part_size or len(own) == 1 for part, own in zip(plan.parts, by_part, strict=True))


def test_a_very_big_host_is_still_cut(store):
    urls = [f"http://big.test/{n}" for n in range(230)]
    plan = ingest.plan(listed(urls), store, Download(), part_size=2, refresh=False)
    assert [len(part) for part in plan.parts] == [100, 100, 30]


def test_robots_txt_is_obeyed_until_that_is_turned_off(get, site):
    rules = b"\xef\xbb\xbfUser-agent: shardmill\nDisallow: /no\n\nUser-agent: *\nDisallow: /yes\n"
    pages = {"/robots.txt": rules, "/yes": PHOTO, "/no": PHOTO, "/via": redirect("/no")}
    refusal = "robots.txt disallows it (download.obey_robots is on)"
    assert reasons(get(pages)) == [None, refusal, refusal]
    assert sorted(request.path for request in site.requests) == ["/robots.txt", "/via", "/yes"]
    assert reasons(get(obey_robots=False)) == [None] * 3
    assert reasons(get()) == [None, refusal, refusal]


def test_a_site_whose_robots_txt_is_down_waits_for_a_later_run(get, site):
    table = get({"/robots.txt": Reply(status=500), "/a": PHOTO})
    assert reasons(table) == ["HTTP 500 Internal Server Error (for robots.txt)"] and site.asked() == []
    assert reasons(get({"/robots.txt": Reply(status=403)})) == [None]


def test_x_robots_tags(get):
    tags = {
        "noai": False,
        "nofollow, NoImageAI": False,
        "none": False,
        "shardmill: noindex": False,
        "max-image-preview:large, noimageindex": False,
        "unavailable_after: Friday, 25 Jun 2010 15:00:00 PST, noindex": False,
        "otherbot: nofollow, noindex": True,
        "max-image-preview: none": True,
        "all": True,
    }
    pages = {f"/{n}": Reply(PHOTO, headers={"X-Robots-Tag": tag}) for n, tag in enumerate(tags)}
    assert [reason is None for reason in reasons(get(pages))] == list(tags.values())
    assert reasons(get(obey_robots=False)) == [None] * len(tags)


def test_images_are_shrunk_as_they_arrive(get):
    pages = {"/big": encoded(picture(1, (300, 200))), "/art": encoded(picture(2, (90, 120)), "PNG")}
    table = get(pages | {"/small": PHOTO}, resize=60)
    stored = list(read_images(table))
    assert [probe(data)[:3] for data in stored[:2]] == [("jpeg", 90, 60), ("png", 60, 80)]
    assert stored[2] == PHOTO and table["width"].to_pylist() == [90, 60, 64]
    assert get()["width"].to_pylist() == [300, 90, 64]


def test_deleting_the_cache_costs_no_request(get, site, store):
    first = get(numbered(3) | {"/gone": Reply(status=410)})
    shutil.rmtree(store.uri("cache"))
    places = ["segment", "gray", "preview"]
    assert get().drop_columns(places).equals(first.drop_columns(places))
    assert site.requests == []


def test_refresh_takes_new_bytes_and_keeps_those_of_rotten_urls(get):
    get(numbered(5))
    rot = [PHOTOS[9], Reply(status=404), b"<html>For sale", Reply(status=500), Reply(bytes(99_999))]
    table = get(dict(zip(numbered(5), rot, strict=True)), refresh=True, max_bytes=50_000)
    assert list(read_images(table)) == [PHOTOS[9], *PHOTOS[1:5]]


@pytest.mark.parametrize("cache_deleted", [False, True])
def test_a_damaged_original_alone_is_fetched_again(get, site, store, cache_deleted):
    table = get(numbered(4))
    with open(table["uri"][2].as_py(), "r+b") as pack:
        pack.seek(table["offset"][2].as_py() + 50)
        pack.write(b"damage")
    if cache_deleted:
        shutil.rmtree(store.uri("cache"))
    else:
        with pytest.raises(ImagesChangedError) as caught:
            list(read_images(table))
        ingest.invalidate(caught.value.rows, store)
    assert list(read_images(get())) == PHOTOS[:4]
    assert site.asked() == ["/2.jpg"]


def test_passwords_are_sent_and_never_kept(site, store):
    site.pages = {"/a?token=hunter2": PHOTO, "/b": redirect(site.url("/a?token=hunter2", "other.test"))}
    urls = [site.url(path, "me:hunter2@a.test") for path in ("/b", "/gone?token=hunter2")]
    table, _ = run_ingest(urls, store, allow_private=True)
    sent = {request.path: request.headers["Authorization"] for request in site.requests}
    assert sent["/b"] == "Basic bWU6aHVudGVyMg==" and sent["/a?token=hunter2"] is None
    kept = [table, *(from_parquet(path.read_bytes()) for path in Path(store.url).rglob("*.parquet"))]
    assert len(kept) == 3 and "hunter2" not in str([one.to_pylist() for one in kept])


def test_cancelling_does_not_wait_for_the_server(get, site):
    def cancel(count):
        if site.waiting:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        get(numbered(3, delay=600), progress=cancel, timeout=600, obey_robots=False)
    assert site.waiting
    assert not [thread for thread in threading.enumerate() if thread.name == "shardmill-download"]


def test_a_full_disk_ends_the_part_and_blames_no_url(get, store, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("shardmill.store.segments.SegmentWriter.add", full)
        get(numbered(3))
    assert store.list("originals") == {}


def test_files_and_urls_mix_and_downloads_go_to_s3(site, bucket, tmp_path):
    site.pages = numbered(2)
    (tmp_path / "a.jpg").write_bytes(PHOTOS[2])
    samples = pa.concat_tables([listed(map(site.url, site.pages)), listed([tmp_path / "a.jpg"])])
    table, _ = run_ingest(samples, Store(bucket), allow_private=True)
    assert list(read_images(table)) == PHOTOS[:3]


def test_a_long_part_commits_as_it_goes(get, site):
    def cancel_at_nine(count):
        counts.append(count)
        if sum(counts) == 9:
            raise InterruptedError

    counts = []
    with pytest.raises(InterruptedError):
        get(numbered(9) | {"/last": [Reply(delay=600), PHOTO]}, part_size=4, progress=cancel_at_nine)
    site.pages["/last"] = PHOTO
    assert reasons(get()) == [None] * 10 and len(site.asked()) == 2


def test_odd_servers_cost_at_most_their_own_row(get):
    pages = {
        "/robots.txt": b"User-agent: *\nDisallow: //[x\nDisallow: http://[\nDisallow: /no\n\xff\0",
        "/[y": PHOTO,
        "/long-header": Reply(PHOTO, headers={"Content-Security-Policy": "x" * 20_000}),
        "/no": PHOTO,
        "/bad-gzip": Reply(PHOTO, headers={"Content-Encoding": "gzip"}),
        "/bad-chunks": Reply(lambda: [b"zz\r\n"], headers={"Transfer-Encoding": "chunked"}),
        "/bad-length": Reply(PHOTO, headers={"Content-Length": "many"}),
        "/bad-location": redirect("http://[/"),
        "/bad-wait": Reply(status=503, headers={"Retry-After": "soon"}),
    }
    found = reasons(get(pages, retries=1))
    assert found[:2] == [None, None] and "robots.txt" in found[2] and all(found[2:])
