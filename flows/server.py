"""The embedded Prefect server: a child process on loopback that lives as long as its parent."""

import atexit
import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from shardmill.errors import InputError, ShardmillError
from shardmill.flows.reports import ROUTE, STORES_VARIABLE
from shardmill.store.files import redact

_START_SECONDS = 600
_DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    # Recorded one at a time, a run's tasks would still be on their way when it ends.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    # Prefect rounds this down to whole seconds, and spins at zero.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
    # The servers of two runs share one SQLite file, and wait their turn.
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
}
_FULL_DEFAULTS = {
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "5",
}
# The parent never writes to stdin, so its end, by any signal, is an end of file.
_CHILD = """
import os, sys, threading
threading.Thread(target=lambda: (sys.stdin.buffer.read(), os._exit(0)), daemon=True).start()
import uvicorn
uvicorn.run(sys.argv[1], factory=True, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
"""


def is_configured() -> bool:
    from prefect.settings import get_current_settings

    return bool(get_current_settings().api.url)


def check_configured() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if problem := client.api_healthcheck():
            raise ShardmillError(
                redact(f"The Prefect server at {client.api_url} does not answer ({problem}); ")
                + "start it, or unset PREFECT_API_URL to use an embedded one."
            )


class Server:
    """Starts at once, and is ready after `wait`.

    Only a `full` one has the UI, runs schedules and shows the reports that lie in `stores`.
    """

    def __init__(self, *, full: bool, port: int = 0, stores: Sequence[str] = ()) -> None:
        from prefect.settings import get_current_settings

        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", port))
            except OSError as error:
                raise InputError(f"Port {port} can't be used ({error.strerror}); choose another.") from error
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.api_url = f"{self.url}/api"
        settings = get_current_settings()
        Path(settings.home).mkdir(parents=True, exist_ok=True)
        environment = _DEFAULTS | dict(os.environ) | settings.to_environment_variables(exclude_unset=True)
        environment |= {"PREFECT__SERVER_FINAL": "1", "PREFECT_UI_API_URL": self.api_url}
        self.log = Path(settings.home, f"shardmill-server-{port}.log") if full else None
        app, self.reports_url = "prefect.server.api.server:create_app", None
        if full:
            # Prefect would unpack its UI into its own install, which may be read-only.
            ui = {"PREFECT_UI_STATIC_DIRECTORY": str(Path(settings.home, "ui"))}
            environment = _FULL_DEFAULTS | ui | environment
        else:
            environment |= {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_UI_ENABLED": "0"}
        # Prefect's password guards only its API, and a report shows the images.
        if stores and not settings.server.api.auth_string:
            app, self.reports_url = "shardmill.flows.reports:create_app", f"{self.url}{ROUTE}"
            environment[STORES_VARIABLE] = json.dumps(list(stores))
        # Two servers must not migrate one database at once.
        self._starting = FileLock(Path(settings.home, "shardmill-server.lock"), thread_local=False)
        self._starting.acquire()
        self._log = self.log.open("w+b") if self.log else tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD, app, str(port)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=environment,
            process_group=0,  # Ctrl-C must leave it up, to record how the run ended
        )
        atexit.register(self.stop)

    def wait(self) -> None:
        import httpx

        deadline = time.monotonic() + _START_SECONDS
        try:
            with httpx.Client(trust_env=False) as client:
                while self.is_running and time.monotonic() < deadline:
                    with contextlib.suppress(httpx.TransportError):
                        if client.get(f"{self.api_url}/health").is_success:
                            return
                    time.sleep(0.05)
        finally:
            self._starting.release()
        self._log.seek(0)
        errors = [line for line in self._log.read().decode(errors="replace").splitlines() if "Error" in line]
        silent = (
            f"it was still starting after {_START_SECONDS} s." if self.is_running else "it gave no reason."
        )
        reason = errors[-1] if errors else silent
        raise ShardmillError(f"The embedded Prefect server did not start: {reason}")

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        # On its way down, it records the task states that it still holds.
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()
        self._starting.release()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Point Prefect's client, in this process and its children, at the server."""
        from prefect.settings import PREFECT_API_URL, temporary_settings

        self.wait()
        direct = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
        if "127.0.0.1" not in direct and any(
            name.lower() in ("http_proxy", "all_proxy") for name in os.environ
        ):
            os.environ["no_proxy"] = ",".join(filter(None, [direct, "127.0.0.1"]))
        with temporary_settings({PREFECT_API_URL: self.api_url}):
            yield


@functools.cache
def embedded() -> Server:
    """The server of all this process's runs."""
    return Server(full=False)
