"""Replies that S3 documents, and that moto never gives by itself."""

import os

import pytest
import stamina
from aiobotocore.client import AioBaseClient
from aiobotocore.httpsession import AIOHTTPSession
from botocore.exceptions import ClientError, ReadTimeoutError

from shardmill.errors import InputError
from shardmill.store import files, s3
from shardmill.store.locators import Locator, read_locators
from shardmill.store.objects import Store
from support.sources import listed, rows

CALL = AioBaseClient._make_api_call


@pytest.fixture
def store(bucket):
    return Store(f"{bucket}/store")


@pytest.fixture
def answer(monkeypatch):
    """Puts `reply(send, arguments)` between the client and the server, for one operation."""
    replies = {}

    async def call(client, operation, arguments):
        async def send(**changes):
            return await CALL(client, operation, arguments | changes)

        return await (replies[operation](send, arguments) if operation in replies else send())

    monkeypatch.setattr(AioBaseClient, "_make_api_call", call)
    with stamina.set_testing(True, attempts=100, cap=True):  # no waits
        yield replies.__setitem__


def refusal(code):
    return ClientError({"Error": {"Code": code, "Message": code}}, "operation")


def refusing(code, times=None, key=""):
    async def reply(send, arguments):
        reply.calls += 1
        if arguments.get("Key", "").endswith(key) and (times is None or reply.calls <= times):
            raise refusal(code)
        return await send()

    reply.calls = 0
    return reply


async def short_pages_after_an_empty_one(send, arguments):
    """A versioned bucket gives an empty page where it passes over many delete markers."""
    token = arguments.pop("ContinuationToken", None)
    if token is None:
        return {"IsTruncated": True, "KeyCount": 0, "NextContinuationToken": "start"}
    return await send(MaxKeys=2, **({} if token == "start" else {"ContinuationToken": token}))


def test_a_listing_follows_every_page_and_keeps_odd_keys(store, answer):
    names = ["a b+c%20.jpg", "b\x01.jpg", "c/d/é.jpg", "e&<.jpg", "f#?.jpg"]
    for name in names:
        store.write(f"photos/{name}", name.encode())
    store.write("photos-2/beside.jpg", b"x")
    fs, root = files.filesystem(store.url)
    fs.call_s3("put_object", Bucket=root.split("/")[0], Key="store/photos/c/")  # as a console makes a folder
    answer("ListObjectsV2", short_pages_after_an_empty_one)
    assert {path: store.read(path) for path in store.list("photos")} == {
        f"photos/{name}": name.encode() for name in names
    }


@pytest.mark.parametrize("obstacle", ["an empty first page", "rights below it only", "an object of its name"])
def test_a_prefix_is_a_source_despite(store, answer, tmp_path, obstacle):
    store.write("photos/cat/1.jpg", b"x")
    if obstacle == "an empty first page":
        answer("ListObjectsV2", short_pages_after_an_empty_one)
    elif obstacle == "rights below it only":
        answer("HeadObject", refusing("403", key="photos"))
    else:
        store.write("photos", b"")
    assert rows(listed(tmp_path, {"kind": "folder", "uri": store.uri("photos")}), "key") == ["cat/1.jpg"]


def test_a_prefix_that_is_missing_or_closed_is_named(store, answer, tmp_path):
    source = {"kind": "folder", "uri": store.uri("photos")}
    with pytest.raises(InputError, match="photos does not exist"):
        listed(tmp_path, source)
    answer("HeadObject", refusing("403"))
    answer("ListObjectsV2", refusing("AccessDenied"))
    with pytest.raises(InputError, match=r"photos can't be read.*credentials"):
        listed(tmp_path, source)


def test_an_archived_object_without_a_suffix_does_not_end_the_listing(store, answer, tmp_path):
    for name in ("cold", "warm"):
        store.write(f"photos/{name}", b"\xff\xd8\xff")
    answer("GetObject", refusing("InvalidObjectState", key="cold"))
    listing = listed(tmp_path, {"kind": "folder", "uri": store.uri("photos")})
    assert rows(listing, "key") == ["warm"] and "Skipped 1 file" in listing.notes[0]


@pytest.mark.parametrize("code", ["AccessDenied", "InvalidObjectState", "ExpiredToken"])
def test_only_a_refusal_of_one_object_is_held_against_it(store, answer, code):
    answer("GetObject", refusing(code))
    found = read_locators([Locator(store.uri("a.jpg"))])
    if code == "ExpiredToken":
        with pytest.raises(PermissionError):
            next(found)
    else:
        assert isinstance(next(found), PermissionError)


def test_an_empty_object_and_a_range_past_the_end_are_empty(store):
    store.write("empty", b"")
    store.write("abc", b"abc")
    assert store.read("empty") == b""
    for offset, expected in [(1, b"bc"), (3, b"")]:
        assert list(read_locators([Locator(store.uri("abc"), offset, 9)])) == [expected]


def test_a_conflict_is_tried_again_but_not_for_ever(store, answer):
    for expected, content in [(None, b"1"), (b"1", b"2")]:
        answer("PutObject", refusing("ConditionalRequestConflict", times=2))
        assert store.swap("latest", expected, content) and store.read("latest") == content
    answer("PutObject", reply := refusing("ConditionalRequestConflict"))
    with pytest.raises(OSError, match="Conflict"):
        store.create("other", b"x")
    assert reply.calls == 6


def test_a_conflict_starts_a_large_upload_anew(store, answer, tmp_path, monkeypatch):
    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda *_, **__: 5 << 20)
    (tmp_path / "shard").write_bytes(data := os.urandom(10 << 20))
    answer("CreateMultipartUpload", starts := refusing("", times=0))
    answer("CompleteMultipartUpload", refusing("ConditionalRequestConflict", times=1))
    assert store.create("shard", tmp_path / "shard")
    assert (starts.calls, store.read("shard")) == (2, data)


def test_a_swap_whose_reply_was_lost_has_still_happened(store, answer):
    async def twice(send, _):
        await send()
        return await send()

    answer("PutObject", twice)
    assert store.swap("latest", None, b"1") and store.swap("latest", b"1", b"2")
    assert not store.swap("latest", b"1", b"3") and store.read("latest") == b"2"


def test_a_swap_of_an_object_that_was_deleted_meanwhile_fails_quietly(store):
    assert not store.swap("latest", b"1", b"2") and store.read("latest") is None


def test_a_stalled_server_is_given_up_after_one_round_of_attempts(bucket, monkeypatch):
    asked = []

    async def stall(session, request):
        asked.append(request.url)
        raise ReadTimeoutError(endpoint_url=request.url)

    monkeypatch.setattr(AIOHTTPSession, "send", stall)
    monkeypatch.setattr("botocore.retryhandler.random.random", lambda: 0)  # no waits
    with pytest.raises(ConnectionError, match="has stopped answering") as stopped:
        files.read_bytes(f"{bucket}/a")
    assert 1 < len(asked) <= 5 and s3.is_transient(stopped.value)
