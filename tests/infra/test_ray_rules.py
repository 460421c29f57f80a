"""What tasks ask of a cluster, and what a node must have. Nothing here starts Ray."""

import socket

import pytest
from prefect.context import serialize_context
from prefect.settings import PREFECT_API_URL, temporary_settings

import shardmill
from shardmill.errors import InputError
from shardmill.store.objects import Store
from shardmill.tasks.execution import cluster
from shardmill.tasks.execution.cluster import heavy_share
from shardmill.tasks.execution.nodes import problem_here
from support.servers import free_port

CPUS, GPUS = {"CPU": 16.0}, {"CPU": 48.0, "GPU": 4.0}


@pytest.mark.parametrize(
    ("nodes", "device", "share"),
    [
        ([CPUS], "auto", {"num_cpus": 8}),
        ([CPUS, {"CPU": 1.0}], "auto", {"num_cpus": 1}),
        ([{"CPU": 192.0}], "auto", {"num_cpus": 16}),
        ([CPUS, GPUS], "cpu", {"num_cpus": 8}),
        ([CPUS, GPUS], "auto", {"num_gpus": 1, "num_cpus": 12}),
        ([GPUS, {"CPU": 4.0, "GPU": 1.0}], "cuda", {"num_gpus": 1, "num_cpus": 4}),
        ([{"CPU": 2.0, "GPU": 8.0}], "auto", {"num_gpus": 1, "num_cpus": 0}),
        ([], "cuda", {"num_gpus": 1, "num_cpus": 1}),
        ([], "auto", {"num_cpus": 1}),
    ],
)
def test_a_task_s_share_lets_every_gpu_and_node_work(nodes, device, share):
    assert heavy_share(nodes, device) == share


def test_one_gpu_can_t_be_named():
    with pytest.raises(InputError, match="Ray picks each task's GPU"):
        heavy_share([GPUS], "cuda:1")


@pytest.mark.parametrize(
    "address", ["ray://127.0.0.1:{}", "127.0.0.1:{}", "http://127.0.0.1:{}", "127.0.0.1"]
)
def test_a_wrong_address_is_bad_input(address, monkeypatch):
    monkeypatch.setattr(cluster, "_join", lambda _: pytest.fail("Ray would try it for minutes"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = address.format(deaf.getsockname()[1])
        with (
            pytest.raises(InputError, match=f"can't join a cluster at {address} "),
            cluster._connected(address),
        ):
            pass


def test_a_node_says_what_it_lacks(tmp_path, prefect_server):
    store = Store(str(tmp_path))
    store.write("probe", b"")

    def problem(version=shardmill.__version__, probe="probe", path=tmp_path):
        return problem_here(version, store, probe, [str(path)], serialize_context()["settings_context"])

    assert problem() == ""
    assert problem(version="0.0.0").startswith(f"has shardmill {shardmill.__version__}, not 0.0.0")
    assert problem(probe="elsewhere").startswith("does not see the store")
    assert problem(path=tmp_path / "photos").startswith(f"does not see {tmp_path / 'photos'}")
    with temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{free_port()}/api"}):
        assert problem().startswith("can't reach Prefect at http://127.0.0.1:")
