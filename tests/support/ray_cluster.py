"""A Ray cluster and a Prefect server in namespaces of their own, where the only network is loopback.

Ray probes cloud metadata and public DNS addresses as it starts, so no Ray process may run anywhere else.
"""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.servers import wait_until

# Ray would swap 127.0.0.1 for the address of the machine's name, which the namespace lacks.
_ADDRESSES = {"head": "127.0.0.2", "gpu": "127.0.0.3"}
HEAD = "127.0.0.2:6379"
CLIENT = "ray://127.0.0.2:10001"
_API = "http://127.0.0.1:4200/api"
_SPY = Path(__file__).parents[1] / "infra" / "spy"
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_SERVER = """
import time
from shardmill.flows import server
server.Server(full=False, port=4200).wait()
print("started", flush=True)
time.sleep(3600)
"""


class Sandbox:
    def __init__(self, first_process, folder):
        self.folder = folder
        self._enter = ["nsenter", f"--target={first_process}", "--user", "--net", "--pid", "--mount"]
        self._enter += ["--preserve-credentials", f"--wd={folder}"]
        self._environment = os.environ | {"PREFECT_HOME": str(folder / "prefect"), "PYTHONUNBUFFERED": "1"}
        self._environment |= {"PREFECT_API_URL": _API, "PREFECT_API_AUTH_STRING": "tests:ray"}
        self._environment |= {"PREFECT_SERVER_API_AUTH_STRING": "tests:ray"}
        self._environment |= {"no_proxy": "*", "RAY_TMPDIR": "/dev/shm", "RAY_memory_monitor_refresh_ms": "0"}
        self._environment |= {"RAY_worker_register_timeout_seconds": "300"}
        self._environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self._started = []

    def start(self, command, *, env=None, **options):
        """In a process group of its own, which is how a signal reaches past nsenter."""
        command, env = [*self._enter, *map(str, command)], self._environment | (env or {})
        self._started.append(subprocess.Popen(command, env=env, text=True, process_group=0, **options))
        return self._started[-1]

    def run(self, command):
        process = self.start(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        stdout, stderr = process.communicate(timeout=900)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def _serve(self, name, command, env=None):
        log = self.folder / f"{name}.log"
        # Ray gives its own agents a fixed few seconds to start, which a busy machine may miss.
        for _ in range(3):
            with log.open("w") as output:
                process = self.start(command, env=env, stdout=output, stderr=output)
            wait_until(lambda p=process: p.poll() is not None or "started" in log.read_text(), name, 600)
            if process.poll() is None:
                return process
        pytest.fail(log.read_text())

    def start_prefect(self):
        return self._serve("prefect", [sys.executable, "-c", _SERVER])

    def start_node(self, name, *options, hidden):
        """A node that sees the folder `hidden` as empty."""
        ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1", *options]
        ray += [f"--node-ip-address={_ADDRESSES[name]}", "--object-store-memory=80000000"]
        script = f"mount -t tmpfs none {shlex.quote(str(hidden))} && exec {shlex.join(ray)}"
        env = {"PYTHONPATH": str(_SPY), "SPY_FOLDER": str(self.folder), "SPY_NODE": name}
        return self._serve(name, ["unshare", "--mount", "sh", "-c", script], env)

    def order(self, action, stage, node="any"):
        """Have the next task of a stage `kill` its worker, or `hold` still."""
        (self.folder / f"{action} {stage} on {node}").touch()

    def notes(self):
        lines = (self.folder / "notes.jsonl").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    def forget_notes(self):
        (self.folder / "notes.jsonl").write_text("")

    def reap(self):
        for process in self._started:
            process.kill()
            process.wait()


@contextlib.contextmanager
def sandbox(folder):
    """Everything started inside ends with the block, since it is in the process namespace too."""
    ip = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if not (ip and shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("Ray runs only in a network namespace, which needs ip, unshare and nsenter")
    # Its stdin closes when the tests end, however they do.
    script = f"{ip} link set lo up && mount -t tmpfs none /dev/shm && {ip} -oneline link && echo . && read _"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*_UNSHARE, "sh", "-c", script], text=True, **pipes) as holder:
        links = []
        while (line := holder.stdout.readline()) != ".\n":
            if not line:
                pytest.skip(
                    f"Ray runs only in a network namespace, and none can be made: {holder.stderr.read()}"
                )
            links.append(line)
        assert [link.split(": ")[1] for link in links if ",UP" in link] == ["lo"]
        first_process = int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text())
        inside = Sandbox(first_process, folder)
        try:
            yield inside
        finally:
            os.kill(first_process, signal.SIGKILL)
            inside.reap()
