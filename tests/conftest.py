import os
import signal
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.servers import free_port, running, s3_environment, seaweedfs

os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled:",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",  # a test without a bucket reaches no real S3
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_DATASETS_OFFLINE="1",
    HF_DATASETS_CACHE=(_datasets_cache := tempfile.TemporaryDirectory(ignore_cleanup_errors=True)).name,
    # Prefect reads this when it is imported, which is before any fixture runs.
    PREFECT_HOME=(_prefect_home := tempfile.TemporaryDirectory(ignore_cleanup_errors=True)).name,
)
os.environ.pop("PREFECT_API_URL", None)
# A suite that a script starts in the background ignores Ctrl-C, and so would the commands that it tests.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_machine_cache(tmp_path_factory):
    os.environ["SHARDMILL_CACHE"] = str(tmp_path_factory.mktemp("machine-cache"))
    os.environ.pop("SHARDMILL_STORE", None)


def _folder_from(variable):
    folder = os.environ.get(variable)
    if not folder or not Path(folder).is_dir():
        pytest.skip(f"needs the folder that {variable} names")
    return Path(folder)


@pytest.fixture(scope="session")
def data_dir():
    """Public images and labels, as docs/benchmarks.md lists them."""
    return _folder_from("SHARDMILL_DATA")


@pytest.fixture(scope="session")
def golden_dir():
    """What the five original code bases produced from tiny inputs."""
    return _folder_from("SHARDMILL_GOLDEN")


@pytest.fixture(scope="session")
def prefect_server():
    """The API URL of one real Prefect server, which this process and its children use from here on."""
    from shardmill.flows.server import Server

    server = Server(full=False)
    with server.in_use(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_API_URL", server.api_url)
        yield server.api_url


@pytest.fixture(scope="session")
def moto_endpoint(tmp_path_factory):
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with running(command, tmp_path_factory.mktemp("moto") / "log", port=port):
        yield f"http://127.0.0.1:{port}"


def _new_bucket(endpoint, monkeypatch):
    import s3fs

    for name, value in s3_environment(endpoint).items():
        monkeypatch.setenv(name, value)
    # A cached client would still point at the server of an earlier test.
    s3fs.S3FileSystem.clear_instance_cache()
    name = f"test-{uuid.uuid4().hex[:12]}"
    s3fs.S3FileSystem().mkdir(name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def seaweedfs_endpoint(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as endpoint:
        yield endpoint


@pytest.fixture(params=["moto", "seaweedfs"])
def each_bucket(request, monkeypatch):
    """Like `bucket`, on each of the two S3 servers in turn."""
    return _new_bucket(request.getfixturevalue(f"{request.param}_endpoint"), monkeypatch)


@pytest.fixture
def seaweedfs_bucket(seaweedfs_endpoint, monkeypatch):
    return _new_bucket(seaweedfs_endpoint, monkeypatch)


@pytest.fixture
def bucket(moto_endpoint, monkeypatch):
    """The URL of an empty bucket on moto, with the AWS variables set for it."""
    return _new_bucket(moto_endpoint, monkeypatch)
