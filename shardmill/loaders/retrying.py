"""Waiting out a remote store's outage, aloud."""

import logging
import os
import random
import time
from collections.abc import Callable
from typing import TypeVar

from shardmill.errors import ShardmillError
from shardmill.store import files, s3
from shardmill.store.versions import Version, open_version

T = TypeVar("T")

# Five minutes, and the time that a server needs to come back.
PATIENCE_SECONDS = 330.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_FIRST_NOTICE_SECONDS, _NOTICE_EVERY_SECONDS = 1.0, 30.0

_log = logging.getLogger("shardmill.loaders")


def with_retries(read: Callable[[], T], uri: str) -> T:
    """What `read` returns, once it no longer fails with a transient error."""
    if files.is_local(uri):
        return read()
    began, pause, notice_at = time.monotonic(), _FIRST_PAUSE, _FIRST_NOTICE_SECONDS
    while True:
        try:
            with s3.single_attempt():
                result = read()
        except Exception as error:
            if not s3.is_transient(error):
                raise
            waited = time.monotonic() - began
            problem = files.redact(
                f"{uri} has been unavailable for {waited:.0f} s ({str(error) or 'timed out'})"
            )
            if waited >= PATIENCE_SECONDS:
                raise ShardmillError(f"{problem}; resume once its server is back.") from error
            if waited >= notice_at:
                _log.warning("%s. Waiting up to %.0f s more.", problem, PATIENCE_SECONDS - waited)
                notice_at = waited + _NOTICE_EVERY_SECONDS
        else:
            if notice_at > _FIRST_NOTICE_SECONDS:
                _log.warning("%s is available again.", files.redact(uri))
            return result
        # Ranks that fail together should not retry together. The global generator is the user's.
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE)


def open_with_retries(uri: str | os.PathLike[str]) -> Version:
    return with_retries(lambda: open_version(uri), os.fspath(uri))
