"""From a dataset's name to its server, with the slow steps side by side."""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from shardmill.store.versions import open_version

if TYPE_CHECKING:
    from shardmill.view.server import ViewServer


def open_server(dataset: str, decisions: str | None = None, port: int = 0) -> "ViewServer":
    """Listening, and ready for `serve_forever`.

    The table is read while the code is imported, and the output's index while the browser starts.
    """
    version, reader = open_version(dataset), ThreadPoolExecutor(1)
    samples = reader.submit(version.table)
    from shardmill.view.server import ViewServer
    from shardmill.view.viewer import Viewer

    viewer = Viewer(version, samples.result(), decisions)
    reader.submit(viewer.prepare)
    reader.shutdown(wait=False)
    return ViewServer(viewer, port)
