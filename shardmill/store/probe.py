"""Trying a store before any work goes into it."""

import uuid
from functools import partial
from typing import Any

from shardmill.errors import InputError, ShardmillError
from shardmill.store import files, s3
from shardmill.store.disk import explain_full_disk
from shardmill.store.objects import SCRATCH, Store


def check_writable(store: Store) -> None:
    """Raise InputError unless the store takes writes and, on S3, obeys their conditions."""
    probe = f"{SCRATCH}/probe-{uuid.uuid4().hex}"
    try:
        with explain_full_disk(store.url):
            store.write(probe, b"")
        try:
            if s3.is_s3(store.url):
                _check_conditions(store, probe)
        finally:
            store.delete(probe)
    except ShardmillError:
        raise
    except Exception as error:  # each file system has errors of its own
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            files.redact(f"The store {store.url} can't be written ({cause}); choose another with --store.")
        ) from error


def _check_conditions(store: Store, probe: str) -> None:
    """Try each header where it must fail and where it must succeed, and judge by what is then stored."""
    fs, target = files.filesystem(store.uri(probe))

    def check(header: str, content: bytes, holds: bool, **condition: Any) -> None:
        cause = ""
        try:
            s3.put_conditionally(partial(fs.pipe_file, target, content, **condition))
        except OSError as error:
            if s3.is_transient(error):
                raise
            cause = f" ({error.strerror or error})"
        if (store.read(probe) == content) != holds:
            raise InputError(
                files.redact(
                    f"The store {store.url} {'refuses' if holds else 'ignores'} conditional writes with "
                    f"{header}{cause}, which keep runs from overwriting each other. Upgrade its server, or "
                    "choose another with --store."
                )
            )

    stale = fs.info(target, refresh=True).get("ETag", "")
    check("If-None-Match", b"1", False, mode="create")
    check("If-Match", b"2", True, IfMatch=stale)
    check("If-Match", b"3", False, IfMatch=stale)
    store.delete(probe)
    check("If-None-Match", b"4", True, mode="create")
