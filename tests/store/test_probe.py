import pytest

from shardmill.errors import InputError
from shardmill.store.objects import Store
from shardmill.store.probe import check_writable
from support.s3_proxy import proxied


def test_a_sound_server_passes_and_keeps_nothing(each_bucket):
    check_writable(store := Store(f"{each_bucket}/store"))
    assert not store.list("cache")


def test_a_server_that_ignores_or_refuses_a_condition_is_found(bucket, moto_endpoint, monkeypatch):
    store = Store(f"{bucket}/store")
    with proxied(moto_endpoint, monkeypatch) as proxy:
        for header in ("If-None-Match", "If-Match"):
            for verb, fault in {
                "ignores": lambda request, header=header: request.headers.__delitem__(header),
                "refuses": lambda request, header=header: 501 if header in request.headers else None,
            }.items():
                proxy.fault = fault
                with pytest.raises(InputError, match=f"{verb} conditional writes with {header}"):
                    check_writable(store)
        assert not store.list("cache")
