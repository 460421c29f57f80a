"""One part's work: read or download, hash, decode once, record."""

from collections.abc import Callable

import pyarrow as pa

from shardmill.ingest.indexes import as_mask
from shardmill.ingest.measuring import start_decoders
from shardmill.ingest.reading import read_rows
from shardmill.ingest.recorder import Recorder
from shardmill.recipe.stages import Download
from shardmill.store.objects import Store


def ingest_part(rows: pa.Table, store: Store, download: Download, progress: Callable[[int], None]) -> None:
    """Ingest the rows that `Plan.rows` gave. `progress` gets increments, 0 too, and may raise to cancel."""
    fetch = as_mask(rows["fetch"])
    with Recorder(store, rows["part_size"][0].as_py()) as recorder:
        damaged = read_rows(rows.filter(~fetch), recorder, progress)
        if len(downloads := pa.concat_tables([rows.filter(fetch), damaged])):
            start_decoders(len(downloads))
            # Only now, since aiohttp is slow to import.
            from shardmill.ingest.receiver import Receiver
            from shardmill.ingest.runner import download_all

            download_all(downloads["url"], download, Receiver(downloads, download, recorder), progress)
