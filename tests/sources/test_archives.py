import gzip
import hashlib
import io
import struct
import tarfile
import tracemalloc
import zipfile

import pytest

from shardmill.errors import InputError, ShardmillError
from shardmill.sources import limits
from shardmill.sources.files import archives, unpack_cache
from shardmill.store import files
from support.sources import contents, jpeg, listed, rows, tar_bytes, write_files, zip_bytes
from support.web import Reply, serving

IMAGES = {"cat/1.jpg": jpeg(1), "cat/é.jpg": jpeg(2), "dog/1.jpg": jpeg(3)}
WRAPPED = {f"./photos/{name}": data for name, data in IMAGES.items()} | {"__MACOSX/photos/._1.jpg": b""}
PACKED = {
    "a.tar": tar_bytes(IMAGES),
    "stored.zip": zip_bytes(WRAPPED, zipfile.ZIP_STORED),
    "a.zip": zip_bytes(IMAGES),
    "bzip2.zip": zip_bytes(IMAGES, zipfile.ZIP_BZIP2),
    "lzma.zip": zip_bytes(IMAGES, zipfile.ZIP_LZMA),
    "a.tar.gz": tar_bytes(WRAPPED, "gz"),
    "a.tar.bz2": tar_bytes(IMAGES, "bz2"),
    "a.tar.xz": tar_bytes(IMAGES, "xz"),
    "classes.tar": tar_bytes(
        {
            "cat.tar": tar_bytes({"1.jpg": jpeg(1), "é.jpg": jpeg(2)}),
            "dog.zip": zip_bytes({"dog/1.jpg": jpeg(3)}),
        }
    ),
}


@pytest.fixture
def archive(list_, data):
    def list_archive(name, content=None, **options):
        if content is not None:
            (data / name).write_bytes(content)
        return list_({"kind": "folder", "uri": data / name, **options})

    return list_archive


def at(url, **options):
    return {"kind": "folder", "uri": url, **options}


@pytest.mark.parametrize("name", PACKED)
def test_an_archive_lists_as_its_folder_does(list_, archive, data, name):
    listing, plain = archive(name, PACKED[name]), list_(at(write_files(data / "plain", IMAGES)))
    assert rows(listing, "id", "label", "length") == rows(plain, "id", "label", "length")
    assert contents(listing) == list(IMAGES.values())
    assert (set(rows(listing, "uri")) == {str(data / name)}) == (name in ("a.tar", "stored.zip"))


def test_unpacking_happens_once_and_again_when_a_pack_or_the_index_is_lost(archive, store, monkeypatch):
    monkeypatch.setattr(unpack_cache, "PACK_BYTES", 1)
    first = archive("a.tar.gz", PACKED["a.tar.gz"])
    (folder,) = (store / used for used in first.uses)
    written = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert archive("a.tar.gz").samples == first.samples
    assert written == {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert len(set(rows(first, "uri"))) == 3
    next(folder.glob("*00001.pack")).unlink()
    assert contents(archive("a.tar.gz")) == list(IMAGES.values())
    index = next(folder.glob("*.parquet"))
    index.write_bytes(bytes(index.stat().st_size))
    assert archive("a.tar.gz").samples == first.samples


def test_a_path_can_go_on_inside_an_archive(archive):
    archive("a.tar.gz", PACKED["a.tar.gz"])
    assert rows(archive("a.tar.gz/photos/dog"), "key") == rows(archive("a.tar.gz/dog"), "key") == ["1.jpg"]
    with pytest.raises(InputError, match="holds no bird"):
        archive("a.tar.gz/bird")


def test_members_and_links_never_leave_the_root(archive, tmp_path):
    (tmp_path / "secret.jpg").write_bytes(b"secret")
    data = io.BytesIO(tar_bytes({"1.jpg": b"one", "../up.jpg": b"up"}))
    with tarfile.open(fileobj=data, mode="a") as tar:
        for name, kind, target in [
            ("hard.jpg", tarfile.LNKTYPE, "1.jpg"),
            ("soft.jpg", tarfile.SYMTYPE, "./1.jpg"),
            ("z.jpg", tarfile.SYMTYPE, str(tmp_path / "secret.jpg")),
        ]:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            tar.addfile(info)
    listing = archive("a.tar.gz", gzip.compress(data.getvalue()))
    assert contents(listing) == [b"one"] * 3
    assert {key for key, reason in rows(listing, "key", "reason") if reason} == {"../up.jpg", "z.jpg"}
    assert listing.classes == []
    assert not list(tmp_path.rglob("up.jpg"))


@pytest.mark.parametrize("place", [43, 200])
@pytest.mark.parametrize("name", ["a.zip", "bzip2.zip", "lzma.zip"])
def test_one_damaged_zip_member_fails_alone(archive, name, place):
    data = bytearray(PACKED[name])
    data[place] ^= 0xFF
    listing = archive(name, bytes(data))
    assert (rows(listing, "status"), contents(listing)) == (["failed", "kept", "kept"], [jpeg(2), jpeg(3)])


def claiming(size, data):
    """A zip whose directory gives its first member this size."""
    struct.pack_into("<I", data := bytearray(data), data.index(b"PK\x01\x02") + 24, size)
    return bytes(data)


def with_peak_memory(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_member_that_is_larger_than_it_claims_fails_alone_in_little_memory(archive, method):
    data = claiming(1000, zip_bytes({"1.jpg": bytes(32 << 20), "2.jpg": jpeg(2)}, method))
    archive("imports.zip", PACKED["a.zip"])
    listing, peak = with_peak_memory(lambda: archive("a.zip", data))
    assert peak < 16 << 20
    assert "copy is damaged" in rows(listing, "reason")[0] and contents(listing) == [jpeg(2)]


def test_a_zip_of_a_method_that_cannot_be_bounded_is_refused_on_every_python(archive):
    zstandard = 93
    struct.pack_into("<H", data := bytearray(PACKED["a.zip"]), data.index(b"PK\x01\x02") + 10, zstandard)
    with pytest.raises(InputError, match=r"a\.zip.*method 93 is not supported.*pack it again"):
        archive("a.zip", bytes(data))


def test_an_lzma_member_gets_no_larger_a_dictionary_than_it_can_use(archive):
    struct.pack_into("<I", data := bytearray(PACKED["lzma.zip"]), 44, 2**32 - 1)
    listing, peak = with_peak_memory(lambda: archive("a.zip", bytes(data)))
    assert peak < 16 << 20 and contents(listing) == list(IMAGES.values())


def test_an_image_in_a_zip_that_passes_the_limit_on_expansion_fails_alone(archive):
    listing = archive("a.zip", claiming(300 << 20, PACKED["bzip2.zip"]))
    assert "past the limit on expansion" in rows(listing, "reason")[0]
    assert contents(listing) == [jpeg(2), jpeg(3)]


@pytest.mark.parametrize("name", ["a.tar", "a.zip", "a.tar.gz", "a.tar.bz2", "a.tar.xz"])
def test_a_cut_off_archive_is_refused(archive, name):
    with pytest.raises(InputError, match=f"{name} is not a valid zip or tar"):
        archive(name, PACKED[name][:1000])


def test_a_damaged_tar_header_does_not_hide_the_rest(archive):
    data = bytearray(tar_bytes({"1.jpg": b"1", "2.jpg": b"2"}))
    data[1024] ^= 0xFF
    with pytest.raises(InputError, match="header at byte 1,024"):
        archive("a.tar", bytes(data))


def declared(size, kind=tarfile.REGTYPE):
    info = tarfile.TarInfo("big.jpg")
    info.size, info.type = size, kind
    return gzip.compress(info.tobuf(tarfile.GNU_FORMAT))


def nested(depth):
    return tar_bytes({"inner.tar": nested(depth - 1)} if depth else IMAGES)


@pytest.mark.parametrize(
    ("name", "content", "limit"),
    [
        ("a.tar.gz", declared(1 << 40), "limit on expansion"),
        ("a.zip", zip_bytes({f"{n}.jpg": bytes(1 << 19) for n in range(4)}), "limit on expansion"),
        ("a.zip", zip_bytes({"1.tar": bytes(2 << 20)}), "limit on expansion"),
        (
            "a.zip",
            zip_bytes({f"{n}.zip": zip_bytes({"1.jpg": bytes(1 << 19)}) for n in range(9)}),
            "expansion",
        ),
        ("a.tar.gz", declared(1 << 40, tarfile.GNUTYPE_LONGNAME), "16 MiB for a member's header"),
        ("a.tar", nested(3), "limit on nesting"),
        ("a.tar", tar_bytes({f"{n}.jpg": b"" for n in range(21)}), "limit of 20 members"),
    ],
    ids=["tar", "zip", "tar in a zip", "zips in a zip", "header", "nesting", "members"],
)
def test_limits_are_named(archive, monkeypatch, name, content, limit):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 20)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 20)
    with pytest.raises(InputError, match=limit):
        archive(name, content)


def test_a_local_archive_is_held_to_its_hash(archive):
    right = hashlib.sha256(PACKED["a.tar"]).hexdigest()
    assert len(archive("a.tar", PACKED["a.tar"], sha256=right.upper()).samples) == 3
    with pytest.raises(InputError, match=f"has the SHA-256 {right}"):
        archive("a.tar", sha256="0" * 64)


@pytest.mark.parametrize("name", ["stored.zip", "a.tar.gz", "classes.tar"])
def test_archive_and_store_on_s3(bucket, name):
    fs, path = files.filesystem(f"{bucket}/{name}")
    fs.pipe(path, PACKED[name])
    assert contents(listed(f"{bucket}/store", at(f"{bucket}/{name}"))) == list(IMAGES.values())


def test_a_url_is_downloaded_once_and_its_secret_is_kept_nowhere(list_, store):
    with serving({"/get?token=hunter2": PACKED["a.tar"]}) as site:
        first = list_(at(site.url("/get?token=hunter2")))
        assert list_(at(site.url("/get?token=rotated"))).samples == first.samples
    assert len(site.requests) == 1
    assert contents(first) == list(IMAGES.values())
    assert any(used.startswith("originals/files/") for used in first.uses)
    kept = [path.read_bytes() for path in store.rglob("*") if path.is_file()]
    assert b"hunter2" not in b"".join(kept) + str(first.samples.to_pylist()).encode()


def broken_off(data, length, etag='"v1"'):
    return Reply(lambda: [data[:length]], headers={"Content-Length": len(data), "ETag": etag})


def test_a_download_resumes_in_the_same_run_and_in_the_next(list_):
    data = PACKED["a.tar"]

    def rest(start, end=None):
        headers = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
        return Reply(lambda: [data[start:end]], 206, headers | {"Content-Length": len(data) - start})

    with serving(
        {"/a.tar": [broken_off(data, 1000), rest(1000, 3000), Reply(status=503), rest(3000)]}
    ) as site:
        source = at(site.url("/a.tar"), sha256=hashlib.sha256(data).hexdigest())
        with pytest.raises(ShardmillError, match=r"HTTP 503.*run again to resume"):
            list_(source, download={"retries": 0})
        assert contents(list_(source)) == list(IMAGES.values())
    asked = [(request.headers["Range"], request.headers["If-Range"]) for request in site.requests]
    assert asked == [(None, None), ("bytes=1000-", '"v1"'), *[("bytes=3000-", '"v1"')] * 2]


def test_a_file_that_changed_in_mid_download_starts_again(list_):
    with serving({"/a.zip": [broken_off(PACKED["stored.zip"], 500), PACKED["a.zip"]]}) as site:
        assert contents(list_(at(site.url("/a.zip")))) == list(IMAGES.values())


def test_a_bad_download_is_named_and_not_kept(list_):
    with serving({"/a.zip": [Reply(status=404), b"<html>sign in</html>", b"wrong", PACKED["a.zip"]]}) as site:
        url = site.url("/a.zip")
        for options, message in (
            ({}, "HTTP 404"),
            ({}, "not a valid zip"),
            ({"sha256": "1" * 64}, "SHA-256"),
        ):
            with pytest.raises(InputError, match=message):
                list_(at(url, **options))
        assert len(list_(at(url)).samples) == 3


def test_a_table_at_a_url_is_fetched_again_only_when_it_changed(list_):
    replies = [
        Reply(b"path\n1.jpg\n", headers={"ETag": '"v1"'}),
        Reply(status=304),
        b"path\n1.jpg\n/etc/a.jpg\n",
    ]
    with serving({"/set/t.csv": replies}) as site:
        runs = [rows(list_({"kind": "table", "uri": site.url("/set/t.csv")}), "uri") for _ in range(3)]
    assert runs == [[site.url("/set/1.jpg")]] * 2 + [[site.url("/set/1.jpg"), None]]
    assert site.requests[1].headers["If-None-Match"] == '"v1"'
