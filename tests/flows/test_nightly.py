"""A nightly job on real photos meets each kind of loss in turn, and keeps a complete `latest`."""

import os
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill import flows
from shardmill.cli import main
from shardmill.errors import InputError
from shardmill.store.integrity import verify
from shardmill.store.objects import Store
from shardmill.store.versions import open_version
from support.pictures import image_folder
from support.runs import NO_AUDIT
from support.web import Reply, serving

SIGNATURE = "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Expires=60&X-Amz-Signature=hush-{}"


class Job:
    """Folders for train and val, a table of files for test, a URL list, and a benchmark to avoid."""

    def __init__(self, folder, photos, store, site):
        self.folder, self.store, self.site, self.night = folder, Store(store), site, 0
        self.photos = iter(photos)
        for place, count in (("photos/train/a", 10), ("photos/train/b", 10), ("photos/val/a", 4)):
            self.fill(place, count)
        self.fill("benchmark", 3)
        self.tests = self.fill("tests", 9)
        self.write_table("path,label")
        site.pages.update({f"/{number}.jpg": next(self.photos).read_bytes() for number in range(12)})
        self.urls = list(site.pages)
        next_reply = site.next_reply
        site.next_reply = lambda path: next_reply(path.partition("?")[0])

    def fill(self, place, count):
        (self.folder / place).mkdir(parents=True)
        return [Path(shutil.copy(next(self.photos), self.folder / place / f"{n}.jpg")) for n in range(count)]

    def write_table(self, header):
        (self.folder / "tests.csv").write_text("\n".join([header, *(f"{path},a" for path in self.tests)]))

    def run(self, *overrides, **options):
        self.night += 1
        urls = [f"{self.site.url(path)}?{SIGNATURE.format(self.night)},b" for path in self.urls]
        (self.folder / "urls.csv").write_text("\n".join(["url,label", *urls]))
        recipe = {
            "name": "nightly",
            "sources": [
                {"kind": "folder", "uri": self.folder / "photos"},
                {"kind": "table", "uri": self.folder / "tests.csv", "split": "test"},
                {"kind": "table", "uri": self.folder / "urls.csv"},
            ],
            "audit": NO_AUDIT | {"avoid": [{"kind": "folder", "uri": self.folder / "benchmark"}]},
            "download": {"allow_private": True, "retries": 0},
            "keep_last": 1,
        }
        return flows.run(recipe, store=self.store.url, overrides=overrides, **options)

    def latest(self):
        version = open_version(self.store.uri("datasets/nightly"))
        assert verify(version) == {}
        return version

    def is_refused(self, why, *overrides):
        before = self.latest().version, set(self.store.list("datasets"))
        with pytest.raises(InputError, match=why):
            self.run(*overrides)
        assert (self.latest().version, set(self.store.list("datasets"))) == before

    def holds(self, data):
        paths = [
            path for top in ("cache", "datasets", "originals", "records") for path in self.store.list(top)
        ]
        contents = [self.store.read(path) for path in paths]
        tables = [pq.read_table(pa.BufferReader(each)) for each in contents if each[:4] == b"PAR1"]
        return any(data in each for each in [*contents, *(str(each.to_pylist()).encode() for each in tables)])


@contextmanager
def spoiled(paths, content=None):
    saved = {path: path.read_bytes() for path in paths}
    for path in saved:
        path.write_bytes(content) if content else path.unlink()
    yield
    for path, data in saved.items():
        path.write_bytes(data)


@pytest.mark.parametrize("place", ["made-up photos on disk", "flowers on disk", "flowers on S3"])
def test_a_nightly_job_meets_each_fault_and_keeps_a_complete_latest(place, tmp_path, request):
    if "flowers" in place:
        photos = sorted((request.getfixturevalue("data_dir") / "flowers").glob("*/*.jpg"))[::12]
    else:
        photos = sorted(image_folder(tmp_path / "made", {"any": 55}).glob("*/*.jpg"))
    store = request.getfixturevalue("seaweedfs_bucket") if "S3" in place else str(tmp_path / "store")
    with serving() as site:
        job = Job(tmp_path, photos, store, site)
        _nights(job, tmp_path, site)


def _nights(job, folder, site):
    theirs = dict.fromkeys(["originals/roses/1.jpg", "cache/mine.npy"], b"mine")
    for path, content in theirs.items():
        job.store.write(path, content)
        if job.store.is_local:
            os.utime(job.store.uri(path), (time.time() - 90 * 86_400,) * 2)
    forbidden, site.pages["/0.jpg"] = site.pages["/0.jpg"], Reply(status=403)
    assert job.run().counts == {"kept": 44, "failed": 1, "filtered": 3}

    site.pages["/0.jpg"], site.requests[:] = forbidden, []
    whole = job.run()
    assert whole.splits == {"train": 32, "val": 4, "test": 9}
    assert [path.partition("?")[0] for path in site.asked()] == ["/0.jpg"], "a new signature is no new URL"
    assert any("keep_last deleted" in note for note in whole.notes)

    with spoiled(folder.glob("photos/val/*/*")):
        job.is_refused("split val has none of its 4 images")
    with spoiled(job.tests, b"junk"):
        job.is_refused(r"tests.csv: 9 of 9 images failed")
    with spoiled(job.tests[:4]):
        job.is_refused(r"tests.csv lost 4 of its 9 usable images", "max_shrink=0.05")
    with spoiled(folder.glob("benchmark/*"), b"junk"):
        job.is_refused("audit.avoid source .*benchmark: 3 of 3")
    job.write_table("path,kind_of_thing")
    job.is_refused("tests.csv lost the labels of 9")
    job.write_table("path,label")
    job.fill("cars/images/red", 3)
    job.is_refused("give it its own name", f"sources=[{{kind: folder, uri: {folder}/cars/images}}]")

    # The URLs die, and one night's list is short.
    downloads, every = dict(site.pages), job.urls
    site.pages.clear()
    job.urls = every[:2]
    job.is_refused("urls.csv lost 10 of its 12")
    assert any("Accepted as lost" in note for note in job.run(accept_loss=True).notes)
    job.urls = every
    assert job.run().version == whole.version
    assert job.run("download.resize=32").splits == whole.splits

    job.urls = every[1:]
    job.run()
    assert job.holds(downloads["/0.jpg"])
    main(
        ["gc", "--store", job.store.url, "--keep-last=1", "--keep-days=0", "--keep-downloads-days=0", "--yes"]
    )
    assert not job.holds(downloads["/0.jpg"])

    main(["forget", job.store.uri("datasets/nightly"), site.url("/5.jpg"), "--yes"])
    assert job.latest().manifest["splits"]["train"] == 30
    site.pages.update(downloads)
    assert job.run().splits["train"] == 30
    assert not job.holds(downloads["/5.jpg"]) and job.holds(downloads["/6.jpg"])

    assert not job.holds(b"hush-")
    assert {path: job.store.read(path) for path in theirs} == theirs
