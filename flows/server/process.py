"""The embedded server's process. Its argument is a listening socket."""

import gc
import os
import socket
import sys
import threading


def _follow_the_parent(may_start: threading.Event) -> None:
    """The parent sends one byte when the database is ours. Its end, by any signal, is an end of file."""
    while os.read(sys.stdin.fileno(), 1):
        may_start.set()
    os._exit(0)


def main(descriptor: str) -> None:
    may_start = threading.Event()
    threading.Thread(target=_follow_the_parent, args=[may_start], daemon=True).start()
    # Loading makes a million objects that all live on, and collecting among them is a quarter of its time.
    gc.set_threshold(200_000)
    import uvicorn

    from shardmill.flows.server.app import create_app

    gc.freeze()
    may_start.wait()
    # asyncio turns off Nagle's 40 ms delay only for a socket that names its protocol.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, int(descriptor))
    uvicorn.Server(uvicorn.Config(create_app, factory=True, log_level="warning")).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
