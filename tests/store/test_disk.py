"""Full disks, and what is on the disk when the power goes."""

import errno
import os
import re
import tempfile

import pytest

from shardmill.store import disk
from shardmill.store.history import History
from shardmill.store.objects import Store
from support.collected import run


@pytest.fixture
def folders(tmp_path, monkeypatch):
    places = {"store": "a/store", "temp folder": "a", "machine cache": "a/cache", "folder": "other"}
    places = {what: str(tmp_path / path) for what, path in places.items()}
    monkeypatch.setattr(tempfile, "tempdir", places["temp folder"])
    monkeypatch.setenv("SHARDMILL_CACHE", places["machine cache"])
    return places


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("what", ["store", "temp folder", "machine cache", "folder"])
def test_a_full_disk_is_named_even_behind_another_error(folders, what, code):
    def write():
        try:
            with disk.writing_to(f"{folders[what]}/file"):
                raise OSError(code, "Full")
        except OSError as error:
            raise ValueError("The task failed") from error

    with pytest.raises(disk.DiskFullError, match=re.escape(f"The {what} {folders[what]} is full")):
        disk.explain_full_disk(folders["store"])(write)()


def test_no_folder_is_blamed_on_a_guess(folders):
    with (
        pytest.raises(disk.DiskFullError, match=r"the store .*, or the machine cache .*, or the temp"),
        disk.explain_full_disk(folders["store"]),
    ):
        raise OSError(errno.EDQUOT, "Full")
    with pytest.raises(PermissionError), disk.explain_full_disk(folders["store"]):
        raise PermissionError(errno.EACCES, "Refused")


def test_all_that_a_version_needs_is_flushed_before_latest_names_it(tmp_path, monkeypatch):
    history, flushed, fsync = History(store := Store(str(tmp_path)), "pets"), {}, os.fsync

    def recorded(descriptor):
        flushed.setdefault(os.fstat(descriptor).st_ino, history.latest())
        fsync(descriptor)

    version = run(store, [0, 1], outputs=[{"format": "folder"}])
    store.write("datasets/pets/latest", b"older")
    monkeypatch.setattr(os, "fsync", recorded)
    history.save_record(version, history.record(version))
    assert history.advance(version)
    needed = [path for name in ("datasets", "originals", "records") for path in (tmp_path / name).rglob("*")]
    needed = [path for path in [tmp_path, *needed] if path.suffix != ".unannounced"]
    assert len(needed) > 15 and {flushed.get(path.stat().st_ino) for path in needed} == {"older"}
