"""Discarding what proved corrupt or outdated, so that a retry of the stages makes it anew."""

from collections.abc import Sequence

import pyarrow.compute as pc

from shardmill import ingest
from shardmill.errors import DamagedError
from shardmill.samples.pixels import ImagesChangedError
from shardmill.store.objects import Store
from shardmill.store.ownership import discard_cached


def discard_corrupt(store: Store, errors: Sequence[BaseException]) -> bool:
    """Says whether every error was of a kind that a retry repairs."""
    return all([_discard_cause(store, error) for error in errors])  # noqa: C419 (no error may be skipped)


def _discard_cause(store: Store, error: BaseException) -> bool:
    if isinstance(error, DamagedError):
        # An error that names the whole store is about something that is gone already.
        return error.uri == store.url or discard_cached(store, error.uri)
    if isinstance(error, ImagesChangedError):
        ingest.invalidate(error.rows, store)
        for uri in pc.unique(error.rows["uri"]).to_pylist():
            discard_cached(store, uri)
        return True
    return False
