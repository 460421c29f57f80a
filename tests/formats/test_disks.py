"""Disks that refuse locks, and disks that fill up."""

import fcntl
import resource
from contextlib import ExitStack

import h5py
import numpy as np
import pytest

from shardmill.formats import icgan_files
from shardmill.formats.captioning import write_store
from shardmill.formats.captioning_labels import write_labels
from shardmill.formats.lmdbdict_file import write_lmdbdict
from support.versions import labelled, sample_table


def test_hdf5_files_are_written_where_no_lock_is_to_be_had(tmp_path):
    paths = [tmp_path / name for name in ("store.h5", "labels.h5", "icgan.h5")]
    with ExitStack() as stack:
        for path in paths:
            fcntl.flock(stack.enter_context(path.open("w")), fcntl.LOCK_EX)
        write_store(tmp_path / "store", "h5", ".npy", ["1"], [np.ones(2)])
        samples = sample_table([labelled(1)[0] | {"captions": ["a cat"]}])
        write_labels(samples, np.arange(1), tmp_path / "labels.json", paths[1], 4, 0)
        with icgan_files.create(paths[2], 1, icgan_files.Chunking(1, False)) as file:
            file.add_features("feats", np.ones((1, 2)))
    for path, name in zip(paths, ("1", "labels", "feats"), strict=True):
        with h5py.File(path) as file:
            assert file[name][:].any()


def test_a_full_disk_is_an_os_error_for_lmdb_too(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def items():
        yield "a", bytes(2 << 20)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))

    try:
        with pytest.raises(OSError, match=r"a\.lmdb can't be written"):
            write_lmdbdict(tmp_path / "a.lmdb", items())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
