"""Real servers on loopback, each ended by its own process id."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from pathlib import Path

import pytest

_TOOLS = Path(__file__).parents[2] / ".tools" / "bin"
_KEY_ID, _SECRET_KEY = "test-key-id", "test-secret-key"
_ports_given = set()


def program(name):
    """The path of a program that .ci/run installs. Without it a test skips, except in CI."""
    path = shutil.which(name, path=os.pathsep.join([str(_TOOLS), os.environ.get("PATH", "")]))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}, which .ci/run installs")
    return path


def free_port():
    """Never the same one twice, since a server that needs several binds none until it has them all."""
    while True:
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port = listener.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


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


def s3_environment(endpoint):
    """The AWS variables for one of these servers."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": _KEY_ID,
        "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
    }


def _takes_a_write(endpoint):
    # Not s3fs, whose event loop would not survive a benchmark's fork.
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    client = Session().create_client(
        "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=_KEY_ID, aws_secret_access_key=_SECRET_KEY
    )
    bucket = f"ready-{uuid.uuid4().hex[:12]}"
    with contextlib.closing(client), contextlib.suppress(BotoCoreError, ClientError):
        client.create_bucket(Bucket=bucket)
        client.put_object(Bucket=bucket, Key="ready", Body=b"1")
        return True
    return False


@contextlib.contextmanager
def seaweedfs(folder, weed=None, volume_megabytes=64):
    """A SeaweedFS S3 endpoint that takes the credentials of `s3_environment`."""
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    credentials = [{"accessKey": _KEY_ID, "secretKey": _SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [weed or program("weed"), "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += [
        f"-master.volumeSizeLimitMB={volume_megabytes}",
        "-volume.max=1000",
        "-volume.preStopSeconds=0",
    ]
    command += ["-master.electionTimeout=1s", "-volume.minFreeSpace=0"]
    for name, port in ports.items():
        command += [f"-{name}.port={port}", f"-{name}.port.grpc={free_port()}"]
    with running(command, folder / "log", port=ports["s3"], cwd=folder) as process:
        endpoint = f"http://127.0.0.1:{ports['s3']}"
        # It listens before its volumes are ready, and fails the writes that come meanwhile.
        wait_until(lambda: _takes_a_write(endpoint), "SeaweedFS to take a write")
        yield endpoint
        process.kill()  # it takes many seconds to shut down politely
