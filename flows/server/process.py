"""The embedded server's process. Its arguments are the app's factory and the port."""

import gc
import os
import sys
import threading


def _follow_the_parent(may_start: threading.Event) -> None:
    """The parent sends one byte when the database is ours. Its end, by any signal, is an end of file."""
    while os.read(sys.stdin.fileno(), 1):
        may_start.set()
    os._exit(0)


def main(app: str, port: str) -> None:
    may_start = threading.Event()
    threading.Thread(target=_follow_the_parent, args=[may_start], daemon=True).start()
    # Loading makes a million objects that all live on, and collecting among them is a quarter of its time.
    gc.set_threshold(200_000)
    import prefect.server.api.server  # noqa: F401
    import uvicorn

    gc.freeze()
    may_start.wait()
    uvicorn.run(app, factory=True, host="127.0.0.1", port=int(port), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
