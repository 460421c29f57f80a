"""The embedded Prefect server: a child process on loopback that lives as long as its parent."""

import atexit
import contextlib
import hmac
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from shardmill.errors import InputError, ShardmillError
from shardmill.flows.server import credentials, own_runs
from shardmill.flows.server.reports import ROUTE, STORES_VARIABLE

_START_SECONDS = 600
_DRAIN_SECONDS = 5
_PASSWORD_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING"
_DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    # Recorded one at a time, a run's tasks would still be on their way when it ends.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    # Prefect rounds this down to whole seconds, and spins at zero.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
    # The servers of two runs share one SQLite file, and wait for each other.
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
    # A recipe is a parameter, and one that lists ten thousand classes is over Prefect's usual limit.
    "PREFECT_SERVER_API_MAX_PARAMETER_SIZE": "0",
}
_FULL_DEFAULTS = {
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "5",
}
_BARE = {
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT_UI_ENABLED": "0",
    # A run uses no blocks, and registering them imports every integration that is installed.
    "PREFECT_API_BLOCKS_REGISTER_ON_START": "0",
    "PREFECT_MEMOIZE_BLOCK_AUTO_REGISTRATION": "0",
}


def _settings() -> Any:
    from prefect.settings import get_current_settings

    return get_current_settings()


def _home() -> Path:
    (home := Path(_settings().home)).mkdir(0o700, parents=True, exist_ok=True)
    return home


def is_configured() -> bool:
    return bool(_settings().api.url)


@contextlib.contextmanager
def answering() -> Iterator[None]:
    """Check that the server is up, and turn what it refuses into an error fit to show."""
    import httpx
    from prefect import get_client

    from shardmill.store.files import redact

    with get_client(sync_client=True) as client:
        if failure := client.api_healthcheck():
            raise ShardmillError(
                redact(f"The Prefect server at {client.api_url} does not answer ({failure}); ")
                + "start it, or unset PREFECT_API_URL to use an embedded one."
            )
    try:
        yield
    except httpx.HTTPStatusError as error:
        if not str(error.request.url).startswith(str(client.api_url)):
            raise
        answer, problem = error.response, error.response.text
        if answer.status_code in (401, 403):
            problem = "check PREFECT_API_AUTH_STRING or PREFECT_API_KEY"
            if (stored := _home() / credentials.PASSWORD_FILE).exists():
                problem += f"; the auth string of `shardmill serve` is in {stored}"
        elif answer.status_code == 422 and "parameters must be less than" in problem.lower():
            problem = "the recipe is too large for it; raise its PREFECT_SERVER_API_MAX_PARAMETER_SIZE"
        raise ShardmillError(
            redact(f"The Prefect server at {client.api_url} answered {answer.status_code}: {problem}.")
        ) from error


def _environment(full: bool) -> dict[str, str]:
    environment = _DEFAULTS | dict(os.environ)
    # Until Prefect is imported, the child finds the same settings by itself.
    if full or "prefect.settings" in sys.modules:
        environment |= _settings().to_environment_variables(exclude_unset=True)
    if not full:
        return environment | _BARE
    # Prefect would unpack its UI into its own install, which may be read-only.
    return _FULL_DEFAULTS | {"PREFECT_UI_STATIC_DIRECTORY": str(_home() / "ui")} | environment


class Server:
    """Loads at once. It opens its database, and then is ready, in `wait`.

    Only a `full` one has the UI, runs schedules and shows the reports that lie in `stores`.
    Its `password` is the user's PREFECT_SERVER_API_AUTH_STRING, else in `password_file`, else for it alone.
    """

    def __init__(self, *, full: bool, port: int = 0, stores: Sequence[str] = ()) -> None:
        own_runs.runs_to_keep()  # A bad value is the user's to fix, and no failure of the server.
        try:
            # Held from here on, so that no other program can take the port and be sent the password.
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise InputError(f"Port {port} can't be used ({reason}); choose another.") from error
        with listener:
            port = listener.getsockname()[1]
            self.url = f"http://127.0.0.1:{port}"
            self.api_url = f"{self.url}/api"
            self.log = credentials.private(_home() / f"shardmill-server-{port}.log") if full else None
            environment = _environment(full) | {"PREFECT_UI_API_URL": self.api_url}
            self.password, self.password_file = environment.get(_PASSWORD_VARIABLE, ""), None
            if full and not self.password:
                self.password = credentials.stored_password(_home())
                self.password_file = _home() / credentials.PASSWORD_FILE
            self.password = environment[_PASSWORD_VARIABLE] = self.password or credentials.new_password()
            self.variables_for_runs = {own_runs.EMBEDDED_VARIABLE: self.api_url}
            if stores:
                self.variables_for_runs |= self._report_variables()
                environment |= self.variables_for_runs | {STORES_VARIABLE: json.dumps(list(stores))}
            self._is_ready = False
            self._log = self.log.open("w+b") if self.log else tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shardmill.flows.server.process", str(listener.fileno())],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                pass_fds=[listener.fileno()],
                umask=0o077,
                process_group=0,  # Ctrl-C must leave it up, to record how the run ended
            )
        atexit.register(self.stop)

    def _report_variables(self) -> dict[str, str]:
        from shardmill.store.report_links import KEY_VARIABLE, URL_VARIABLE

        # Never made from the user's own password, which a link would let someone guess offline.
        key = hmac.new(credentials.stored_password(_home()).encode(), b"reports", "sha256").hexdigest()
        return {URL_VARIABLE: f"{self.url}{ROUTE}", KEY_VARIABLE: key}

    def wait(self) -> None:
        import httpx
        from filelock import FileLock

        if self._is_ready and self.is_running:
            return
        # Two servers must not migrate one database at once.
        with FileLock(_home() / "shardmill-server.lock"), httpx.Client(trust_env=False) as client:
            credentials.protect_database(_settings().server.database.connection_url.get_secret_value())
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(b"\n")  # type: ignore[union-attr]
            deadline = time.monotonic() + _START_SECONDS
            while self.is_running and time.monotonic() < deadline:
                with contextlib.suppress(httpx.TransportError):
                    self._is_ready = client.get(f"{self.api_url}/health").is_success
                if self._is_ready:
                    return
                time.sleep(0.05)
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

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Point Prefect's client, in this process and its children, at the server."""
        from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

        self.wait()
        direct = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
        if "127.0.0.1" not in direct and any(
            name.lower() in ("http_proxy", "all_proxy") for name in os.environ
        ):
            os.environ["no_proxy"] = ",".join(filter(None, [direct, "127.0.0.1"]))
        settings: dict[Any, str] = {PREFECT_API_URL: self.api_url, PREFECT_API_AUTH_STRING: self.password}
        variables = self.variables_for_runs | {"PREFECT_API_AUTH_STRING": self.password}
        with temporary_settings(settings), _in_environment(variables):
            try:
                yield
            finally:
                # Under a running event loop, as in a notebook, Prefect would return coroutines and not wait.
                with ThreadPoolExecutor(1) as thread:
                    thread.submit(_send_what_is_queued).result()


def _send_what_is_queued() -> None:
    """Prefect sends logs and task states in the background, and an embedded server ends with the process."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=_DRAIN_SECONDS)
    APILogWorker.drain_all(timeout=_DRAIN_SECONDS)


@contextlib.contextmanager
def _in_environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


_embedded: list[Server] = []


def start_early() -> None:
    """Start the embedded server on a guess: asking Prefect whether a profile names another takes seconds."""
    if not (_embedded or "prefect.settings" in sys.modules or os.environ.get("PREFECT_API_URL")):
        _embedded.append(Server(full=False))


def embedded() -> Server | None:
    """The server of all this process's runs, unless another is configured."""
    if is_configured():
        while _embedded:
            _embedded.pop().stop()
        return None
    if not (_embedded and _embedded[0].is_running):
        _embedded[:] = [Server(full=False)]
    return _embedded[0]
