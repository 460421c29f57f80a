import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="disabled:",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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
