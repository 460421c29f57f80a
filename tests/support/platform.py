"""A Prefect server's API as a test sees it, and Postgres to keep its data in."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import httpx

from support.servers import free_port, program

PATIENCE = 600
_FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


def eventually(ready, what):
    """Like `wait_until`, but it asks seldom: each question costs a server some work."""
    deadline = time.monotonic() + PATIENCE
    while not (answer := ready()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.5)
    return answer


def own_environment(home, **variables):
    """For a program that must not find the server which other tests share."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    return kept | {"PREFECT_HOME": str(home), "PREFECT_SERVER_ANALYTICS_ENABLED": "false"} | variables


def database_bytes(home):
    """The embedded server's database and its journal."""
    return b"".join(path.read_bytes() for path in sorted(Path(home).glob("prefect.db*"), reverse=True))


class Api:
    def __init__(self, url, password=None):
        self.url = url
        password = password or os.environ.get("PREFECT_API_AUTH_STRING")
        auth = tuple(password.split(":", 1)) if password else None
        self._client = httpx.Client(base_url=url, auth=auth, timeout=PATIENCE, trust_env=False)

    def ask(self, method, path, body=None):
        def answered():  # A busy SQLite is a 503, which Prefect's own client also tries again.
            answer = self._client.request(method, path, json=body)
            return answer.status_code != 503 and answer

        answer = eventually(answered, path)
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    def deployment(self, name, flow="shardmill"):
        return self.ask("GET", f"/deployments/name/{flow}/{name}")

    def start(self, name, **body):
        return self.ask("POST", f"/deployments/{self.deployment(name)['id']}/create_flow_run", body)["id"]

    def run(self, run_id):
        return self.ask("GET", f"/flow_runs/{run_id}")

    def runs(self, name, flow="shardmill"):
        which = {"deployments": {"id": {"any_": [self.deployment(name, flow)["id"]]}}}
        return self.ask("POST", "/flow_runs/filter", which | {"sort": "EXPECTED_START_TIME_ASC"})

    def ended(self, run_id):
        eventually(lambda: self.run(run_id)["state_type"] in _FINAL, "a run to end")
        return self.run(run_id)

    def set_state(self, run_id, **state):
        self.ask("POST", f"/flow_runs/{run_id}/set_state", {"state": state})

    def tasks(self, run_id):
        """The state of each of a run's tasks, by name, without the name's remark that it was cached."""
        found = self.ask("POST", "/task_runs/filter", {"flow_runs": {"id": {"any_": [run_id]}}})
        return {task["name"].removesuffix(" (cached)"): task["state_name"] for task in found}

    def artifacts(self, run_id):
        return self.ask("POST", "/artifacts/filter", {"flow_runs": {"id": {"any_": [run_id]}}})

    def events(self, name):
        return self.ask("POST", "/events/filter", {"filter": {"event": {"name": [name]}}})["events"]


def _without_root():
    """A command's prefix and its user, for Postgres, which refuses root."""
    if os.geteuid() != 0:
        return [], None
    # In a user namespace, root has another id and still reaches a checkout that is closed to other users.
    prefix = ["unshare", "--map-user=65534"]
    if shutil.which("unshare") and not subprocess.call([*prefix, "true"], stderr=subprocess.DEVNULL):
        return prefix, None
    # Containers often forbid namespaces.
    return [], "nobody"


@contextlib.contextmanager
def postgres():
    """The URL of an empty database."""
    initdb, server, is_ready = program("initdb"), program("postgres"), program("pg_isready")
    prefix, user = _without_root()
    # Not one of pytest's folders, which no other user may enter.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        data, port = Path(folder, "data"), str(free_port())
        options = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        subprocess.run(
            [*prefix, initdb, data, "-U", "prefect", "-A", "trust", "-E", "UTF8", "-N"], check=True, **options
        )
        command = [*prefix, server, "-D", data, "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with subprocess.Popen(command, **options) as process:
            try:
                ask = [is_ready, "-q", "-h", "127.0.0.1", "-p", port, "-U", "prefect", "-d", "postgres"]
                eventually(lambda: process.poll() is not None or not subprocess.call(ask), "Postgres")
                assert process.poll() is None
                yield f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"
            finally:
                process.send_signal(signal.SIGQUIT)
