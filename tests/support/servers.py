"""Real servers on loopback, each ended by its own process id."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

_TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def program(name):
    """The path of a program that .ci/run installs. Without it a test skips, except in CI."""
    path = shutil.which(name, path=os.pathsep.join([str(_TOOLS), os.environ.get("PATH", "")]))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}, which .ci/run installs")
    return path


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(ready, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (answer := ready()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return answer


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(command, log, *, port=None, env=None, cwd=None):
    """Run a program for the length of the block. With `port`, wait until it listens there."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, cwd=cwd
        )
    try:
        if port:
            wait_until(lambda: process.poll() is not None or is_listening(port), f"{command[0]} (see {log})")
            assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def seaweedfs(folder):
    """A SeaweedFS S3 endpoint that takes the tests' credentials."""
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    credentials = [{"accessKey": "test-key-id", "secretKey": "test-secret-key"}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [program("weed"), "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=1000", "-volume.preStopSeconds=0"]
    command += ["-master.electionTimeout=1s", "-volume.minFreeSpace=0"]
    for name, port in ports.items():
        command += [f"-{name}.port={port}", f"-{name}.port.grpc={free_port()}"]
    with running(command, folder / "log", port=ports["s3"], cwd=folder) as process:
        yield f"http://127.0.0.1:{ports['s3']}"
        process.kill()  # it takes many seconds to shut down politely
