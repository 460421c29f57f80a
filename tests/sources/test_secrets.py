import gzip
import io
import json
import tempfile
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import InputError
from shardmill.sources.files.opener import open_tree
from shardmill.sources.url_keys import file_key, image_keys
from support.sources import coco_document, contents, jpeg, rows, tar_bytes, write_files, zip_bytes
from support.web import Reply, serving

SECRET = "hunter2hunter2"
URL = f"https://h/a.jpg?v=1&X-Amz-Signature={SECRET}"


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


TABLES = {
    "t.csv": f"path\n{URL}\nb.jpg\n".encode(),
    "t.tsv": f"path\n{URL}\nb.jpg\n".encode("utf-16"),
    "long.csv": f"path,note\n{URL},{'x' * 5000}\nb.jpg,\n".encode(),
    "t.csv.gz": gzip.compress(f"path\n{URL}\nb.jpg\n".encode()),
    "t.jsonl": (json.dumps({"path": URL}).replace("/", r"\/").replace("&", r"\u0026") + '\n"b.jpg"').encode(),
    "t.parquet": parquet(path=[URL, "b.jpg"]),
}


@pytest.fixture
def kept(store, tmp_path, monkeypatch):
    """All that the store and the temporary folder hold, with Parquet decoded."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))

    def read():
        paths = [path for folder in (store, tmp_path / "tmp") for path in folder.rglob("*") if path.is_file()]
        return b"".join(
            str(pq.read_table(path).to_pylist()).encode() if path.suffix == ".parquet" else path.read_bytes()
            for path in paths
        )

    return read


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("archive", ["set.zip", "set.tgz"])
def test_a_signed_table_in_an_archive_is_read_each_time_and_never_kept(list_, data, kept, name, archive):
    members = {name: TABLES[name], "b.jpg": jpeg(1)}
    write_files(data, {archive: zip_bytes(members) if archive == "set.zip" else tar_bytes(members, "gz")})
    for _ in range(2):
        assert rows(list_({"kind": "table", "uri": data / archive}), "uri")[0] == URL
        assert jpeg(1) in kept()
        assert TABLES[name] not in kept() and SECRET.encode() not in kept()


@pytest.mark.parametrize("name", TABLES)
def test_a_signed_table_at_a_url_is_not_kept(list_, kept, name):
    with serving({f"/{name}": Reply(TABLES[name], headers={"ETag": '"1"'})}) as site:
        for _ in range(2):
            assert rows(list_({"kind": "table", "uri": site.url(f"/{name}")}), "uri")[0] == URL
    assert kept() == b""


def test_annotations_and_sidecars_with_secrets_give_their_samples(list_, data, kept):
    document = coco_document(1)
    document["categories"][0]["icon"] = URL
    document["annotations"].append({"image_id": 1, "caption": f"from {URL}"})
    shard = {"a.jpg": jpeg(2), "a.json": json.dumps({"origin": {"url": URL}}), "a.txt": URL}
    coco = zip_bytes({"0001.jpg": jpeg(1), "a.json": json.dumps(document)})
    write_files(data, {"coco.zip": coco, "shard.tgz": tar_bytes(shard, "gz")})
    sources = [
        {"kind": "coco", "uri": data / "coco.zip", "annotations": data / "coco.zip/a.json"},
        {"kind": "webdataset", "uri": data / "shard.tgz"},
    ]
    hidden = URL.replace(SECRET, "***")
    for _ in range(2):
        listing = list_(*sources)
        assert contents(listing) == [jpeg(1), jpeg(2)]
        assert rows(listing, "captions") == [[f"from {hidden}"], [hidden]]
        assert SECRET.encode() not in kept() + str(listing).encode()


@pytest.mark.parametrize("inner", ["in.tar", "in.zip", "in.tgz"])
def test_an_archive_in_a_compressed_one_leaves_no_secret(list_, data, kept, inner):
    members = {"t.csv": TABLES["t.csv"], "b.jpg": jpeg(1)}
    packed = {
        "in.tar": tar_bytes(members),
        "in.zip": zip_bytes(members, 0),
        "in.tgz": tar_bytes(members, "gz"),
    }
    write_files(data, {"set.tgz": tar_bytes({inner: packed[inner]}, "gz")})
    for _ in range(2):
        listing = list_({"kind": "table", "uri": data / "set.tgz" / inner / "t.csv"})
        assert rows(listing, "uri")[0] == URL
        assert contents(replace(listing, samples=listing.samples[1:])) == [jpeg(1)]
        assert packed[inner] not in kept() and SECRET.encode() not in kept()


def test_no_column_but_the_locator_holds_a_secret(list_, data):
    cells = ",".join([URL] * 5)
    write_files(data, {"t.csv": f"url,label,caption,group,mine\n{cells}\nsee {URL},,,,\n"})
    listing = list_({"kind": "table", "uri": data / "t.csv"})
    assert rows(listing, "status") == ["kept", "failed"]
    assert SECRET not in str([listing.samples.drop_columns("uri").to_pylist(), listing.classes])


def test_a_tree_outside_a_run_still_reads_such_a_member(data, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "cache"))
    write_files(data, {"a.zip": zip_bytes({"a.xml": URL})})
    for _ in range(2):
        assert open_tree(data / "a.zip").entry("a.xml").read() == URL.encode()


def key(url):
    return image_keys(pa.array([url]))[0].as_py()


SIGNINGS = [
    "X-Amz-Algorithm=A&X-Amz-Date={0}&X-Amz-Signature={0}",
    "x-oss-date={0}&x-oss-expires={0}&x-oss-signature={0}",
    "OSSAccessKeyId={0}&Expires={0}&Signature={0}",
    "sv=1&se={0}&sig={0}",
    "hdnts=exp={0}~hmac={0}",
    "temp_url_sig={0}&temp_url_expires={0}",
    "q-sign-time={0}&q-signature={0}",
    "token={0}&expires={0}",
    "ex={0}&is={0}&hm={0}",
]


@given(st.sampled_from(SIGNINGS), st.integers(0), st.integers(0))
def test_signing_again_changes_no_key_and_another_version_does(signing, one, other):
    for name, key_of in (("a.jpg", key), ("a.zip", file_key)):
        first, second = (f"https://h/{name}?v=1&{signing.format(number)}" for number in (one, other))
        assert key_of(first) == key_of(second) != key_of(first.replace("?v=1", "?v=2"))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://h/a.jpg?w=1&&x#top", "https://h/a.jpg?w=1&&x#top"),
        ("https://h/get?sign=stop&expires=3", "https://h/get?sign=stop&expires=3"),
        ("https://me:pw@h/a.jpg", "https://h/a.jpg"),
        ("https://h/a.jpg?token=1&w=2", "https://h/a.jpg?token=***&w=2"),
        ("https://h/a.jpg?X-Amz-Signature=1&x-id=GetObject", "https://h/a.jpg?x-id=GetObject"),
    ],
)
def test_the_keys_of_the_first_release_stay(url, expected):
    assert key(url) == expected


def test_a_signed_archive_is_fetched_once_and_two_files_are_never_taken_for_one(list_):
    one, other = (zip_bytes({f"{seed}.jpg": jpeg(seed)}) for seed in (1, 2))
    with serving({"/a.zip?token=1&expires=1": one, "/get?token=1": one, "/get?token=2": other}) as site:

        def images(path):
            return contents(list_({"kind": "folder", "uri": site.url(path)}))

        assert images("/a.zip?token=1&expires=1") == images("/a.zip?token=2&expires=2") == [jpeg(1)]
        with pytest.raises(InputError, match="give each source its sha256"):
            list_(*({"kind": "folder", "name": n, "uri": site.url(f"/get?token={n}")} for n in "12"))
