import os
import socket

import pytest

from shardmill.ingest import client
from shardmill.store.objects import Store
from support.ingesting import run_ingest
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


@pytest.fixture
def get(site, store):
    """Serve the pages, and ingest all of them that are named, or else all of them."""

    def run(pages=(), paths=None, **options):
        site.pages.update(pages)
        site.requests.clear()
        urls = [site.url(path) for path in paths or site.pages if path != "/robots.txt"]
        return run_ingest(urls, store, **({"allow_private": True} | options))[0]

    return run
