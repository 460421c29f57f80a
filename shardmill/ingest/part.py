"""One part's work: read or download, hash, decode once, record."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from shardmill.ingest.indexes import as_mask
from shardmill.ingest.measuring import start_decoders
from shardmill.ingest.reading import measure_files
from shardmill.ingest.receiver import Receiver
from shardmill.ingest.recorder import Recorder
from shardmill.recipe.stages import Download
from shardmill.store import tombstones
from shardmill.store.objects import Store


def ingest_part(rows: pa.Table, store: Store, download: Download, progress: Callable[[int], None]) -> None:
    """Ingest the rows that `Plan.rows` gave. `progress` gets increments, 0 too, and may raise to cancel."""
    gone, is_download = tombstones.load(store), as_mask(rows["url_key"].is_valid())
    with Recorder(store, rows["part_size"][0].as_py()) as recorder:
        measure_files(rows.filter(~is_download), recorder, gone, progress)
        rows = rows.filter(is_download)
        fetch = as_mask(rows["fetch"])
        corrupt = Receiver(rows, download, recorder, gone).use_stored(
            np.flatnonzero(~fetch).tolist(), progress
        )
        if len(rows := pa.concat_tables([rows.filter(fetch), rows.take(pa.array(corrupt, pa.int64()))])):
            start_decoders(len(rows))
            # Only now, since aiohttp is slow to import.
            from shardmill.ingest.runner import download_all

            download_all(rows["url"], download, Receiver(rows, download, recorder, gone), progress)
