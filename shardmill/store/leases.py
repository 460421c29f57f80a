"""Runs and gc announce themselves, and only then look for each other, so that at least one gives way."""

import contextlib
import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardmill.store import schemas
from shardmill.store.disk import no_space_error
from shardmill.store.objects import Store

FOLDER = "leases"
_HEARTBEAT_SECONDS = 20
_RETRY_SECONDS = 0.02
_EXPIRY_SECONDS = 300


@dataclass(frozen=True)
class Lease:
    store: Store
    path: str

    def others(self, kind: str) -> list[str]:
        """The datasets (or, for gc, empty names) of the other live leases of a kind. Removes dead ones."""
        listed = self.store.list(FOLDER)
        # Ages are read from the store's clock, since machines' clocks differ.
        now = listed[self.path].modified if self.path in listed else time.time()
        live = []
        for path, info in listed.items():
            if path == self.path or not re.fullmatch(f"{FOLDER}/{kind}-[0-9a-f]{{32}}", path):
                continue
            if (content := self.store.read(path)) is None:
                continue
            holder = schemas.parse(content, schemas.ANY_OBJECT) or {}
            if now - info.modified > _EXPIRY_SECONDS or _has_died(holder):
                self.store.delete(path)
            else:
                live.append(str(holder.get("dataset", "")))
        return live


@contextlib.contextmanager
def announce(store: Store, kind: str, dataset: str = "") -> Iterator[Lease]:
    path = f"{FOLDER}/{kind}-{uuid.uuid4().hex}"
    content = json.dumps({"dataset": dataset, "machine": _machine(), "pid": os.getpid()}).encode()
    ended = threading.Event()

    def renew() -> bool:
        try:
            store.write(path, content)
        except OSError as error:
            if kind != "gc" or not store.is_local or no_space_error(error) is None:
                raise
            # gc must work on a full disk. Where not even an empty lease fits, no run can start either.
            try:
                store.touch(path)
            except OSError:
                return False
        return True

    def keep_alive(stored: bool) -> None:
        while not ended.wait(_HEARTBEAT_SECONDS if stored else _RETRY_SECONDS):
            with contextlib.suppress(Exception):  # the next beat tries again
                stored = renew()

    stored = renew()
    lease = Lease(store, path)
    heart = threading.Thread(target=keep_alive, args=[stored], daemon=True)
    heart.start()
    try:
        yield lease
    finally:
        ended.set()
        heart.join()
        with contextlib.suppress(Exception):  # it expires by itself
            store.delete(lease.path)


@contextlib.contextmanager
def announce_run(store: Store, dataset: str, on_wait: Callable[[], None]) -> Iterator[None]:
    with announce(store, "run", dataset) as lease:
        if lease.others("gc"):
            on_wait()
            while lease.others("gc"):
                time.sleep(1)
        yield


def _machine() -> str:
    """Equal for two processes only if they can see each other's ids; containers may share a host name."""
    try:
        return f"{socket.gethostname()} {uuid.getnode()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"


def _has_died(holder: dict[str, object]) -> bool:
    pid = holder.get("pid")
    if os.name != "posix" or holder.get("machine") != _machine() or not isinstance(pid, int):
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
