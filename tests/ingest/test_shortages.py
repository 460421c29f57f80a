import errno
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from shardmill.errors import ShardmillError
from shardmill.ingest import client
from support.ingesting import run_ingest
from support.pictures import encoded, picture

PHOTO = encoded(picture(1))
UNDER_A_LIMIT = """
import resource, socket, sys
from shardmill.store.objects import Store
from support.ingesting import run_ingest

resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
real = socket.getaddrinfo
socket.getaddrinfo = lambda host, port, *_, **__: real("127.0.0.1", port, socket.AF_INET, socket.SOCK_STREAM)
from shardmill.ingest import client
client.SHORTAGE_SECONDS = 0
table, _ = run_ingest(sys.argv[2:], Store(sys.argv[1]), part_size=1000, allow_private=True, retries=0)
print(set(table["reason"].to_pylist()))
"""


def test_more_hosts_than_open_files(site, store):
    site.pages = {"/a": PHOTO}
    urls = [site.url("/a", f"host{number}.test") for number in range(250)]
    command = [sys.executable, "-c", UNDER_A_LIMIT, store.url, *urls]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert done.stdout == "{None}\n", done.stderr


def refuse_connections(monkeypatch, code, times):
    real, refusals = socket.socket.connect, iter(range(times))

    def connect(self, address):
        if next(refusals, None) is not None:
            raise OSError(code, os.strerror(code))
        return real(self, address)

    monkeypatch.setattr(socket.socket, "connect", connect)


@pytest.mark.parametrize(
    "code", [errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM]
)
def test_a_brief_shortage_costs_no_try_and_a_long_one_blames_no_url(get, site, store, monkeypatch, code):
    site.pages = {"/a": PHOTO}
    with monkeypatch.context() as patch, pytest.raises(ShardmillError, match="This machine ran out"):
        patch.setattr(client, "SHORTAGE_SECONDS", 0.02)
        refuse_connections(patch, code, 10**6)
        get()
    assert store.list("originals") == {}
    refuse_connections(monkeypatch, code, 3)
    assert get(retries=0)["reason"].to_pylist() == [None]


def test_an_address_that_this_machine_has_no_ipv6_for_fails_alone(site, store, monkeypatch):
    refuse_connections(monkeypatch, errno.EADDRNOTAVAIL, 10**6)
    table, _ = run_ingest([site.url("/a", "[::1]")], store, allow_private=True, retries=0)
    assert "can't connect to the host" in table["reason"][0].as_py()


def test_a_full_temporary_folder_is_named(get, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    monkeypatch.setattr(client, "SHORTAGE_SECONDS", 0)
    folder = tempfile.gettempdir()
    with pytest.raises(ShardmillError, match=f"free some space in {folder}"):
        get({"/a": PHOTO + bytes(3 << 20)})


def test_a_file_is_not_blamed_for_too_many_open_files(store, tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(errno.EMFILE, "Too many open files")

    (tmp_path / "a.jpg").write_bytes(PHOTO)
    monkeypatch.setattr("shardmill.store.locators.FileIO", refuse)
    with pytest.raises(ShardmillError, match="ulimit -n"):
        run_ingest([tmp_path / "a.jpg"], store)
