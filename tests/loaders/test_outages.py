"""A real S3 server behind a proxy that breaks. The pauses between retries pass on a clock of the test's."""

import types

import pytest

from shardmill.errors import ShardmillError
from shardmill.loaders import ShardDataset, reading, retrying
from shardmill.store import s3
from support.loading import pixels_of, small_loader
from support.s3_proxy import proxied
from support.versions import labelled, publish


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + 10 * seconds)
    monkeypatch.setattr(retrying, "time", clock)
    return clock


@pytest.fixture
def proxy(bucket, moto_endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "cache"))
    with proxied(moto_endpoint, monkeypatch) as proxy:
        yield proxy


@pytest.fixture
def uri(bucket, proxy):
    return publish(bucket, labelled(4)).uri


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    local = publish(tmp_path_factory.mktemp("store"), labelled(4))
    return list(pixels_of(small_loader(local.uri, batch_size=2)).items())


def test_five_minutes_of_each_outage_change_nothing_and_are_announced(uri, proxy, clock, expected, caplog):
    def outage(fault):
        end = clock.now + 300
        proxy.fault = lambda request: fault if clock.now < end else None

    dataset = ShardDataset(uri, cache_size=0)
    outage("cut")
    assert dataset[0]["image"].size == (64, 48)
    outage(503)
    loader = small_loader(uri, batch_size=2)
    outage("reset")
    found = list(pixels_of(loader).items())
    assert found == expected and clock.now > 900
    told = [record.getMessage() for record in caplog.records if record.name == "shardmill.loaders"]
    assert uri in told[0] and "Waiting" in told[0]
    assert sum("available again" in line for line in told) == 3 and len(told) < 40


@pytest.mark.parametrize("fault", ["stall", "trickle"])
def test_a_request_that_hangs_is_timed_out(uri, proxy, clock, fault):
    dataset = ShardDataset(uri, cache_size=0)
    expected = dataset.read(0)
    with pytest.MonkeyPatch.context() as hurried:
        hurried.setattr(proxy, "fault", lambda request: fault)
        if fault == "stall":
            hurried.setitem(s3._SINGLE_ATTEMPT, "read_timeout", 0.3)
        else:
            hurried.setattr(reading, "_LEAST_TIMEOUT", 0.3)
        clock.sleep = lambda seconds: hurried.undo()
        assert dataset.read(0) == expected and proxy.fault(None) is None


def test_a_longer_outage_is_named_and_a_refusal_is_not_waited_for(uri, proxy, clock, expected):
    loader = small_loader(uri, batch_size=2)
    proxy.fault = lambda request: 403
    with pytest.raises(ShardmillError, match=r"000.tar can't be read at sample .*AccessDenied"):
        list(loader)
    assert clock.now == 0
    proxy.fault = lambda request: 503
    with pytest.raises(ShardmillError, match=r"000.tar has been unavailable for 3\d\d s"):
        list(loader)
    proxy.fault = lambda request: None
    assert list(pixels_of(loader).items()) == expected
