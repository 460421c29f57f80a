"""Parts as one stream. Each wait below ends only if two things overlap, so nothing is timed."""

import threading
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.embed.torch_engines import BatchEngine, Lane
from shardmill.store.objects import SCRATCH, Store
from shardmill.tasks.execution import streams
from shardmill.tasks.execution.streams import Stream, run_stream, streams_of

PATIENCE = 60


class Job:
    """Parts of ten images each. An image is its number, and so is its row."""

    def __init__(self, folder, monkeypatch, parts=8):
        self.store, self.saved, self.batches = Store(str(folder)), [], []
        self.on_read = self.on_batch = self.on_save = lambda number: None
        self.stream = Stream(tuple(self.part(n, parts) for n in range(parts)), f"{SCRATCH}/{'a' * 32}")
        monkeypatch.setattr(streams, "_HANDFUL", 2)

    @staticmethod
    def part(number, of):
        table = pa.table({"n": range(10 * number, 10 * number + 10)})
        return SimpleNamespace(number=number + 1, of=of, size=10, table=lambda: table)

    def read(self, table):
        for number in table["n"].to_pylist():
            self.on_read(number)
            yield bytes([number])

    def network(self, pictures):
        self.batches.append(pictures[:, 0].tolist())
        self.on_batch(int(pictures[0, 0]))
        return pictures.float()

    def save(self, table, rows):
        assert [row[0] for row in rows] == table["n"].to_pylist()
        self.on_save(table["n"][0].as_py())
        self.saved += table["n"].to_pylist()

    def run(self, lanes=2):
        engine = BatchEngine([Lane(self.network, "cpu") for _ in range(lanes)], 4)

        def compute(images):
            return engine.rows(lambda data: np.array(list(data), np.uint8), images)

        run_stream(self.store, self.stream, self.read, compute, self.save)


@pytest.fixture
def job(tmp_path, monkeypatch):
    return Job(tmp_path, monkeypatch)


def at(wanted, action):
    return lambda number: number == wanted and action()


def waiting_for(event):
    def wait():
        assert event.wait(PATIENCE)

    return wait


def test_batches_are_full_across_parts(job):
    job.run()
    assert sorted(job.batches) == np.arange(80).reshape(-1, 4).tolist()
    assert job.saved == list(range(80))


def test_later_parts_are_read_while_the_device_is_at_the_first(job):
    read = threading.Event()
    job.on_read, job.on_batch = at(70, read.set), at(0, waiting_for(read))
    job.run()


def test_the_device_goes_on_while_a_part_is_saved(job):
    computing = threading.Event()
    job.on_batch, job.on_save = at(36, computing.set), at(0, waiting_for(computing))
    job.run()


def test_all_lanes_work_at_once_though_a_part_fills_only_some(job):
    together = threading.Barrier(5, timeout=PATIENCE)
    job.on_batch = lambda number: together.wait()
    job.run(lanes=5)


@pytest.mark.parametrize("failing", ["on_read", "on_save"])
def test_a_failure_keeps_the_parts_before_it_and_a_retry_does_the_rest(job, failing):
    def fail():
        raise OSError("The connection was lost.")

    setattr(job, failing, at(30, fail))
    with pytest.raises(OSError, match="connection was lost"):
        job.run()
    assert job.saved == list(range(30))
    setattr(job, failing, lambda number: None)
    job.run()
    assert job.saved == list(range(80))


@pytest.mark.parametrize("failing", ["on_read", "on_save"])
def test_passing_faults_use_up_no_retry_while_parts_are_saved_between_them(job, failing):
    faults = {10, 30, 40, 70}

    def fail_once(number):
        if number in faults:
            faults.remove(number)
            raise ConnectionResetError

    setattr(job, failing, fail_once)
    job.run()
    assert not faults
    assert job.saved == list(range(80))


def test_a_lasting_fault_is_not_tried_again(job):
    tries = []

    def fail():
        tries.append(1)
        raise PermissionError

    job.on_save = at(30, fail)
    with pytest.raises(PermissionError):
        job.run()
    assert tries == [1]


@given(st.integers(0, 3000), st.integers(1, 9))
def test_gpus_get_equal_shares_of_the_parts(count, gpus):
    cluster = SimpleNamespace(searchers=lambda: gpus, needs=lambda gpu: {"num_gpus": 1})
    deleted = []
    run = SimpleNamespace(store=SimpleNamespace(delete=lambda *paths: deleted.extend(paths)))
    with streams_of(SimpleNamespace(cluster=cluster, run=run), range(count)) as found:
        sizes = [len(stream.parts) for stream in found]
    assert [part for stream in found for part in stream.parts] == list(range(count))
    assert len(found) == count or len(found) % gpus == 0
    assert not sizes or (0 < min(sizes) >= max(sizes) - 1 and max(sizes) <= 512)
    assert len(set(deleted)) == sum(size > 1 for size in sizes)
