"""Trying a store before any work goes into it."""

import uuid

from shardmill.errors import InputError
from shardmill.store import files
from shardmill.store.objects import SCRATCH, Store


def check_writable(store: Store) -> None:
    probe = f"{SCRATCH}/probe-{uuid.uuid4().hex}"
    try:
        store.write(probe, b"")
        store.delete(probe)
    except InputError:
        raise
    except Exception as error:  # each file system has errors of its own
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            files.redact(f"The store {store.url} can't be written ({cause}); choose another with --store.")
        ) from error
