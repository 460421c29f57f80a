import pytest

from shardmill.errors import ShardmillError
from shardmill.ingest import measuring
from support.pictures import encoded, picture
from support.servers import wait_until

PHOTOS = [encoded(picture(seed, (40 + seed, 30))) for seed in range(3)]


@pytest.fixture(autouse=True)
def pool(monkeypatch):
    monkeypatch.setattr(measuring, "_pool", measuring._Pool())
    yield measuring._pool
    measuring._pool.close()


def widths(images):
    return [row.get("width", row.get("reason")) for _, row in measuring.measure_all(enumerate(images))]


def use_fragile_decoder(tmp_path, monkeypatch, dies):
    (tmp_path / "fragile.py").write_text(
        "import os\n"
        "from shardmill.images import measures\n"
        "sound = measures.measure\n"
        f"measures.measure = lambda images: os._exit(139) if {dies} else sound(images)\n"
        "measures._serve()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(measuring, "_PROGRAM", "fragile")


def test_a_machine_that_can_decode_nothing_blames_no_image(tmp_path, monkeypatch):
    use_fragile_decoder(tmp_path, monkeypatch, "images")
    with pytest.raises(ShardmillError, match="free some memory"):
        widths(PHOTOS)


def test_an_image_that_kills_its_worker_fails_alone(tmp_path, monkeypatch):
    use_fragile_decoder(tmp_path, monkeypatch, "b'fatal' in images")
    assert widths([PHOTOS[0], b"fatal", PHOTOS[1]]) == [40, "the decoder crashed or ran out of memory", 41]


def test_an_idle_worker_stops_and_another_takes_over(pool, monkeypatch):
    monkeypatch.setattr(measuring, "IDLE_SECONDS", 1)
    assert widths(PHOTOS) == [40, 41, 42]
    process = pool.idle[0].process
    wait_until(lambda: process.poll() is not None, "the worker to stop")
    assert widths(PHOTOS) == [40, 41, 42]


def test_a_worker_ends_with_its_parents_pipe(pool):
    widths(PHOTOS)
    process = pool.idle[0].process
    process.stdin.close()
    assert process.wait(60) == 0


def test_a_worker_that_cannot_start_blames_no_image(monkeypatch):
    monkeypatch.setattr(measuring, "_PROGRAM", "no_such_module")
    with pytest.raises(ShardmillError, match="did not start"):
        widths(PHOTOS)


def test_workers_that_are_started_early_take_the_work_and_are_not_doubled(pool):
    measuring.start_decoders(1)
    (worker,) = pool.idle
    measuring.start_decoders(1)
    assert widths(PHOTOS) == [40, 41, 42] and pool.idle == [worker]
