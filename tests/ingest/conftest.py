import os
import socket

import pytest

from shardmill.ingest import client
from shardmill.store.objects import Store
from support.web import serving


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


@pytest.fixture
def site(monkeypatch):
    """A server, and a fake resolver: names under .test lead to the server, and no other name resolves."""
    real = socket.getaddrinfo

    def resolve(host, port, *args, **kwargs):
        if host.endswith(".test") or host == "127.0.0.1":
            return real("127.0.0.1", port, socket.AF_INET, socket.SOCK_STREAM)
        raise socket.gaierror(socket.EAI_NONAME, "no such name")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(client, "FIRST_BACKOFF", 0.01)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with serving() as server:
        yield server
