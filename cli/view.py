"""`shardmill view`: every sample of a version, in a browser."""

import contextlib
import signal
import sys
from typing import Annotated

from cyclopts import Parameter, validators

from shardmill.cli.printing import print_line


def view(
    dataset: str,
    /,
    *,
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535), show_default=False)] = 0,
    decisions: str | None = None,
) -> None:
    """Look at every sample in a browser, and keep, drop or relabel.

    It prints the link, and serves until stopped.

    Parameters
    ----------
    dataset
        A version's folder, or a dataset's folder for its latest version.
    port
        The port on 127.0.0.1. By default a free one.
    decisions
        The file that decisions go to. By default the recipe's audit.decisions, else NAME-decisions.csv here.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        from shardmill.store.files import redact
        from shardmill.view.opening import open_server

        with open_server(dataset, decisions, port) as server:
            print(server.link, flush=True)
            destination = server.viewer.review.destination
            with contextlib.redirect_stdout(sys.stderr):
                if destination.note:
                    print_line(destination.note)
                print_line(f"Decisions go to {redact(destination.uri)}. Ctrl-C stops.")
            server.serve_forever()
