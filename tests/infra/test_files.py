"""The image, the Compose stack and the CloudFormation stack, as far as they can be checked unstarted."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from prefect.settings import Settings

from shardmill.deployments.jobs import Job, job_variables
from support.servers import free_port, is_listening, program, running, wait_until

ROOT = Path(__file__).parents[2]
INFRA = ROOT / "infra"
SECRETS = {name: f"the-{name}" for name in ("PREFECT_PASSWORD", "POSTGRES_PASSWORD", "S3_SECRET_KEY")}


def compose_config(variables):
    command = [program("docker-compose"), "--file", INFRA / "compose.yaml", "--env-file", os.devnull]
    command += ["--profile=*", "config", "--format=json"]
    return subprocess.run(
        command, env=variables | {"SHARDMILL_INPUT": "/srv"}, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def services():
    done = compose_config(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("secret", SECRETS)
def test_compose_has_no_default_password(secret):
    done = compose_config(SECRETS | {secret: ""})
    assert done.returncode != 0
    assert f"set {secret} in infra/.env" in done.stderr


def test_compose_publishes_two_ports_on_loopback(services):
    ports = [
        (port["host_ip"], port["target"]) for each in services.values() for port in each.get("ports", [])
    ]
    assert sorted(ports) == [("127.0.0.1", 4200), ("127.0.0.1", 8333)]


def test_compose_gives_prefect_a_password_and_postgres(services, monkeypatch):
    for name, value in (services["server"]["environment"] | services["gpu-worker"]["environment"]).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("PREFECT_HOME")
    settings = Settings()
    assert settings.server.api.auth_string == settings.api.auth_string
    assert settings.api.auth_string.get_secret_value() == "admin:the-PREFECT_PASSWORD"
    assert re.fullmatch(
        r"postgresql\+asyncpg://prefect:the-POSTGRES_PASSWORD@postgres(:5432)?/prefect",
        settings.server.database.connection_url.get_secret_value(),
    )


@pytest.mark.platform
def test_compose_s_own_commands_make_a_bucket_that_needs_the_key(services, tmp_path):
    import s3fs

    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    command = [
        each.replace("0.0.0.0", "127.0.0.1").replace("/data", ".") for each in services["s3"]["command"]
    ]
    for name, port in ports.items():
        command += [f"-{name}.port={port}", f"-{name}.port.grpc={free_port()}"]
    endpoint = f"http://127.0.0.1:{ports['s3']}"
    env = os.environ | services["s3"]["environment"]
    with running([program("weed"), *command], tmp_path / "log", env=env, cwd=tmp_path) as weed:
        wait_until(lambda: is_listening(ports["s3"]), "SeaweedFS")
        env = os.environ | services["bucket"]["environment"] | {"AWS_ENDPOINT_URL": endpoint}
        for _ in ("first start", "restart"):
            subprocess.run([sys.executable, *services["bucket"]["command"][1:]], env=env, check=True)

        def files(**credentials):
            return s3fs.S3FileSystem(endpoint_url=endpoint, **credentials).ls("shardmill")

        assert files(key="shardmill", secret=SECRETS["S3_SECRET_KEY"]) == []
        for credentials in ({"anon": True}, {"key": "shardmill", "secret": "another"}):
            with pytest.raises(PermissionError):
                files(**credentials)
        weed.kill()


def test_the_image_is_built_from_what_dockerignore_lets_in_and_writes_only_to_two_folders():
    dockerfile = (INFRA / "Dockerfile").read_text()
    copied = {path for line in re.findall(r"^COPY ([^-].*)", dockerfile, re.M) for path in line.split()[:-1]}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert int(re.search(r"^USER (\d+)", dockerfile, re.M)[1]) > 0
    for name in ("HOME", "SHARDMILL_CACHE", "HF_HOME", "NUMBA_CACHE_DIR", "PREFECT_HOME"):
        assert re.search(rf"\b{name}=(/var/cache/shardmill|/tmp/)", dockerfile)


def test_kubernetes_runs_an_untagged_image_that_its_node_has():
    built = subprocess.check_output([program("kubectl"), "kustomize", INFRA / "kubernetes" / "server"])
    pods = [
        each["spec"]["template"]["spec"]
        for each in yaml.safe_load_all(built)
        if "template" in each.get("spec", {})
    ]
    ours = [each for pod in pods for each in pod["containers"] if each["image"] == "shardmill"]
    assert [each["imagePullPolicy"] for each in ours] == ["IfNotPresent"] * 2


def test_cfn_lint_passes():
    done = subprocess.run(
        [
            Path(sys.executable).with_name("cfn-lint"),
            "--include-checks=I",
            "--template",
            INFRA / "aws" / "eks.yaml",
        ],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_aws_stack_fits_the_manifests_and_the_jobs():
    stack = yaml.load((INFRA / "aws" / "eks.yaml").read_text(), yaml.BaseLoader)
    nodes = stack["Resources"]["GpuNodes"]["Properties"]
    assert nodes["ScalingConfig"]["MinSize"] == nodes["ScalingConfig"]["DesiredSize"] == "0"
    tolerations = job_variables(Job(gpus=1), "kubernetes")["tolerations"]
    assert [(taint["Key"], taint["Effect"].title().replace("_", "")) for taint in nodes["Taints"]] == [
        (each["key"], each["effect"]) for each in tolerations
    ]
    built = subprocess.check_output([program("kubectl"), "kustomize", INFRA / "kubernetes" / "worker"])
    accounts = [each["metadata"] for each in yaml.safe_load_all(built) if each["kind"] == "ServiceAccount"]
    defaults = {name: each.get("Default") for name, each in stack["Parameters"].items()}
    assert {"name": defaults["ServiceAccount"], "namespace": defaults["Namespace"]} in accounts
