"""Originals outlive releases: URLs rot, so what is stored must never need its URL again."""

import hashlib
import zlib

import pyarrow as pa

from shardmill.ingest import indexes
from shardmill.samples.pixels import read_images
from shardmill.store.tables import to_parquet
from support.ingesting import run_ingest
from support.pictures import encoded, picture

PHOTO = encoded(picture(1))


def test_originals_of_format_1_are_read(site, store):
    """If this fails, stores in use would lose their downloads: change the code, not the test."""
    row = {
        "key": hashlib.blake2b(b"https://gone.invalid/a.jpg\0None", digest_size=16).hexdigest(),
        "reason": None,
        "again": False,
        **dict.fromkeys(["allow_private", "obey_robots", "max_bytes", "refused_by"]),
        "original": {"offset": 0, "length": len(PHOTO), "crc": zlib.crc32(PHOTO)},
        "sha256": hashlib.sha256(PHOTO).hexdigest(),
        "received": len(PHOTO),
    }
    index = pa.Table.from_pylist([row], metadata={"pack_bytes": str(len(PHOTO))})
    store.write("originals/packs/1/0-0.pack", PHOTO)
    store.write("originals/packs/1/0-0.index.parquet", to_parquet(index))
    table, _ = run_ingest(["https://gone.invalid/a.jpg"], store)
    assert table["status"].to_pylist() == ["kept"] and list(read_images(table)) == [PHOTO]


def test_a_new_decoder_asks_only_for_what_the_old_one_refused(get, site, monkeypatch):
    get({"/a": PHOTO, "/new-format": [b"unknown so far", PHOTO]}, ["/a", "/new-format", "/gone"])
    monkeypatch.setattr(indexes, "VERSION", indexes.VERSION + 1)
    table = get(paths=["/a", "/new-format", "/gone"])
    assert table["status"].to_pylist() == ["kept", "kept", "failed"]
    assert site.asked() == ["/new-format"]
