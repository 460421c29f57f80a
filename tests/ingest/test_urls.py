import hashlib
import shutil

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.images import decode
from shardmill.ingest import indexes, originals_of, planning
from shardmill.samples.pixels import read_images
from shardmill.store.urls import identities, identity
from support.pictures import encoded, picture
from support.traces import find_traces
from support.web import Reply

SIGNATURES = {
    "s3-v4": "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=K{0}%2F&X-Amz-Date={0}&X-Amz-Expires={0}"
    "&X-Amz-SignedHeaders=host&X-Amz-Security-Token=t{0}&X-Amz-Signature=a{0}",
    "s3-v2": "AWSAccessKeyId=K{0}&Signature=a{0}%3D&x-amz-security-token=t{0}&Expires={0}",
    "cloudfront": "Expires={0}&Signature=a{0}~_&Key-Pair-Id=K{0}",
    "cloudfront-policy": "Policy=p{0}&Signature=a{0}&Key-Pair-Id=K{0}",
    "gcs-v4": "X-Goog-Algorithm=GOOG4&X-Goog-Credential=c{0}&X-Goog-Date={0}&x-goog-signature={0}",
    "gcs-v2": "GoogleAccessId=me{0}@example.com&Expires={0}&Signature=a{0}",
    "azure": "sv=202{0}&st={0}&se={0}&sr=b&sp=r&spr=https&skoid={0}&sktid={0}&skt={0}&ske={0}&sks=b&sig=a{0}",
    "akamai": "hdnts=exp={0}~acl=/*~hmac=a{0}",
    "oss": "OSSAccessKeyId=K{0}&Expires={0}&Signature=a{0}",
    "cos": "q-sign-algorithm=sha1&q-ak=K{0}&q-sign-time={0}&q-key-time={0}&q-header-list=&q-signature=a{0}",
    "swift": "temp_url_sig=a{0}&temp_url_expires={0}",
    "own": "expires={0}&signature=a{0}",
}


@pytest.mark.parametrize("scheme", SIGNATURES)
def test_a_signature_is_dropped_and_all_else_is_kept(scheme):
    signature = SIGNATURES[scheme].format(1)
    own = "versionId=3&w=200&key=cat&id=7&x-oss-process=crop&snapshot=5&sku=9"
    urls = [
        f"https://me:p@ss@h/a?{signature}",
        f"https://h/a?{own}&{signature}",
        f"https://h/a?{signature}&{own}",
    ]
    assert list(map(identity, urls)) == ["https://h/a", *[f"https://h/a?{own}"] * 2]


@pytest.mark.parametrize(
    "url",
    [
        "https://h/get?key=cat.jpg",
        "https://h/get?token=abc",
        "https://h/get.php?token=abc&expires=5",
        "https://h/get.jpg?token=cat.jpg",
        "https://h/random?sig=1",
        "https://h/a.jpg?expires=5&se=1&sp=2&policy=crop",
        "https://h/a@2x.jpg?by=me@h",
        "https://h/a.jpg?",
        "https://h/a.jpg#?token=1",
    ],
)
def test_what_may_name_the_image_stays(url):
    assert identity(url) == url


def test_a_token_beside_a_file_name_is_a_credential_unless_the_list_shows_otherwise():
    urls = ["https://h/a.jpg?alt=media&token=1", "https://h/get?file=b.png&sig=2", None]
    assert identities(pa.array(urls)).to_pylist() == [
        "https://h/a.jpg?alt=media",
        "https://h/get?file=b.png",
        None,
    ]
    urls = ["https://h/image.jpg?token=1", "https://h/image.jpg?token=2"]
    assert identities(pa.array(urls)).to_pylist() == urls


@given(
    st.sampled_from(["http://h/a", "http://u:p@h/a.jpg"]),
    st.lists(
        st.sampled_from([*SIGNATURES.values(), "w=1", "token=1", "md5=1", "oh=1", "oe=1", "API_KEY=1", ""])
    ),
)
def test_a_list_of_one_agrees_with_the_single_url(start, parts):
    url = f"{start}?{'&'.join(parts)}"
    assert identities(pa.array([url])).to_pylist() == [identity(url)]
    assert ("w=1" in identity(url)) == ("w=1" in parts)


def test_images_that_only_a_token_tells_apart_stay_apart_in_later_lists(get, site, store):
    pages = {f"/image.jpg?token={name}": encoded(picture(seed)) for seed, name in enumerate("ABCD")}
    a, b, c, d = hashes = {path: hashlib.sha256(data).hexdigest() for path, data in pages.items()}
    for night in ([a], [a, b], [b], [a], [c], [d], [b, a]):
        assert get(pages, night)["sha256"].to_pylist() == [hashes[path] for path in night]
    assert site.asked() == []
    assert set(originals_of(store, [site.url(b)])["sha256"].to_pylist()) == {hashes[b]}


FIRST, SECOND, THIRD, PLACEHOLDER = (encoded(picture(seed)) for seed in range(10, 14))


@pytest.fixture
def night(get):
    """What a list of `/0.jpg?token=…`, `/1.jpg?token=…` and so on gives, if the server has these replies."""

    def run(token, *replies, **options):
        pages = {f"/{number}.jpg?token=secret{token}": reply for number, reply in enumerate(replies)}
        table = get(pages, list(pages), **options)
        kept = table["sha256"].is_valid()
        images = read_images(table.filter(kept))
        return [next(images) if is_kept else None for is_kept in kept.to_pylist()]

    return run


@pytest.mark.parametrize("pictures", [[FIRST, SECOND, FIRST], [FIRST, FIRST, SECOND, THIRD]], ids=len)
def test_a_token_that_selects_the_picture_needs_no_list_to_show_it(night, site, store, pictures):
    for token, data in enumerate(pictures):
        assert night(token, data) == [data]
    for token, data in enumerate(pictures):
        assert night(token, Reply(status=403)) == [data] and site.asked() == []
        found = originals_of(store, [site.url(f"/0.jpg?token=secret{token}")])
        assert set(found["sha256"].to_pylist()) == {hashlib.sha256(data).hexdigest()}


@pytest.mark.parametrize("resize", [None, 20])
def test_a_new_token_for_the_same_picture_stores_nothing(night, site, store, resize):
    first, before = night(0, FIRST, resize=resize), store.list("originals")
    for token in (1, 2):
        shutil.rmtree(store.uri("cache"))
        assert night(token, FIRST, resize=resize) == first
    assert store.list("originals") == before
    assert len(originals_of(store, [site.url("/0.jpg")])) == 1
    assert find_traces(store.url, {"token": b"secret"}) == {}


def test_a_replaced_picture_is_stored_once(night, store):
    for token, data in enumerate([FIRST, SECOND, SECOND, SECOND]):
        assert night(token, data) == [data]
    assert len(indexes.originals(store).rows()) == 2


def test_a_stored_picture_stands_in_until_a_token_has_selected_another(night, site):
    night(0, FIRST)
    for requests in (1, 0):
        assert night(1, Reply(status=404)) == [FIRST] and len(site.asked()) == requests
    assert night(2, FIRST) == night(3, Reply(status=404)) == [FIRST]
    assert decode(night(4, Reply(status=404), resize=20)[0]).height == 20
    night(5, SECOND)
    assert night(6, Reply(status=404)) == [None]


def test_a_token_that_was_refused_for_a_while_still_gives_its_own_picture(night):
    night(0, FIRST)
    night(1, Reply(status=403))
    assert night(1, SECOND) == [SECOND] and night(0, Reply(status=404)) == [FIRST]


def test_a_url_that_never_gave_a_picture_is_asked_once_for_each_token(night, site):
    for token, requests in [(0, 1), (0, 0), (1, 1), (1, 0)]:
        assert night(token, Reply(status=404)) == [None] and len(site.asked()) == requests


def test_many_proven_urls_need_no_request(night, site, monkeypatch):
    monkeypatch.setattr(planning, "_FEW_TOKENS", 1)
    for token, requests in enumerate([2, 2, 0, 0]):
        assert night(token, FIRST, SECOND) == [FIRST, SECOND] and len(site.asked()) == requests
    assert night(4, FIRST, THIRD, refresh=True) == [FIRST, THIRD]
    assert night(5, FIRST, SECOND) == [FIRST, SECOND]


def test_a_placeholder_under_a_new_token_replaces_no_picture(night):
    for token in (0, 1):
        night(token, FIRST, SECOND, THIRD)
    assert night(2, *[PLACEHOLDER] * 3) == [FIRST, SECOND, THIRD]
    assert None not in night(3, *[PLACEHOLDER] * 3, resize=20)
