"""From a dataset's name to its server, with the slow steps side by side."""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from shardmill.store.versions import open_version

if TYPE_CHECKING:
    from shardmill.view.server import ViewServer


def open_server(dataset: str, decisions: str | None = None, port: int = 0) -> "ViewServer":
    """Listening, and ready for `serve_forever`. The tables are read while the code is imported."""
    version, reader = open_version(dataset), ThreadPoolExecutor(1)
    samples = reader.submit(version.table)
    from shardmill.view.originals import read_best_index

    index = reader.submit(read_best_index, version)
    reader.shutdown(wait=False)
    from shardmill.view.server import ViewServer
    from shardmill.view.viewer import Viewer

    return ViewServer(Viewer(version, samples.result(), index.result, decisions), port)
