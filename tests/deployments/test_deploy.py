"""`shardmill deploy` on a real server, and the jobs that Prefect's own workers make of its deployments."""

import asyncio
import subprocess
import sys
import uuid
from importlib.resources import files

import pytest
from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.flows import load_flow_from_entrypoint
from prefect.settings import PREFECT_API_URL, temporary_settings
from prefect.workers.process import ProcessWorker

from shardmill.cli import main
from shardmill.deployments.jobs import Job
from shardmill.deployments.pools import Pool
from shardmill.deployments.serving import end_abandoned_runs
from shardmill.deployments.templates import base_job_template
from shardmill.recipe import Recipe
from support.platform import Api
from support.runs import recipe_for, write_recipe

STORE = "s3://bucket/store"
STAY = [{"prefect.deployments.steps.set_working_directory": {"directory": "."}}]


@pytest.fixture
def api(prefect_server):
    return Api(prefect_server)


@pytest.fixture
def name():
    """Of a recipe and of its pool."""
    return f"set-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def deploy(api, name, tmp_path, capsys):
    """Runs the command, and gives its exit status and what it wrote to stderr."""
    recipe = write_recipe(tmp_path / "recipe.json", recipe_for("s3://bucket/photos", STORE, name=name))

    def run(*flags):
        try:
            main(["deploy", str(recipe), "--pool", name, *map(str, flags)])
        except SystemExit as ending:
            return ending.code, capsys.readouterr().err
        return 0, capsys.readouterr().err

    return run


def configuration_of(worker, deployment):
    async def resolve():
        async with get_client() as client:
            run = FlowRun(flow_id=deployment["flow_id"], deployment_id=deployment["id"], name="run")
            pool = await client.read_work_pool(deployment["work_pool_name"])
            return await worker.job_configuration.resolve_for_flow_run(
                run, client=client, work_pool=pool, worker_name="worker"
            )

    return asyncio.run(resolve())


def pod_of(deployment):
    worker = pytest.importorskip("prefect_kubernetes.worker").KubernetesWorker
    return configuration_of(worker, deployment).job_manifest["spec"]["template"]["spec"]


def test_only_the_job_on_the_gpu_pool_asks_kubernetes_for_a_gpu(deploy, api, name):
    flags = "--type kubernetes --image mill:cpu --gpu-image mill:cuda --cpus 3.5 --memory 8GiB --gpus 2"
    flags += " --gpu-memory 32gb --service-account mill --secret aws --gpu-node-selector card=l4"
    assert deploy(*flags.split(), "--gpu-pool", f"{name}-gpu") == (0, "")

    recipe = api.deployment(name)["parameters"]["recipe"]
    assert recipe["compute"]["gpu_deployment"] == f"shardmill-features/{name}"
    cpu, gpu = pod_of(api.deployment(name)), pod_of(api.deployment(name, "shardmill-features"))
    assert cpu["containers"][0]["resources"]["limits"] == {"cpu": "3.5", "memory": "8Gi"}
    assert not cpu.keys() & {"tolerations", "nodeSelector"}
    (container,) = gpu["containers"]
    assert container["resources"]["limits"] == {"cpu": "3.5", "memory": "32G", "nvidia.com/gpu": 2}
    assert (cpu["containers"][0]["image"], container["image"]) == ("mill:cpu", "mill:cuda")
    assert gpu["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert (gpu["nodeSelector"], gpu["serviceAccountName"]) == ({"card": "l4"}, "mill")
    assert container["envFrom"] == [{"secretRef": {"name": "aws"}}]
    assert {"name": "OMP_NUM_THREADS", "value": "4"} in container["env"]
    assert container["volumeMounts"][0]["mountPath"] == "/dev/shm"
    assert gpu["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": "2Gi"}


def test_an_existing_kubernetes_pool_gains_gpus_and_keeps_its_edits(deploy, api, name):
    template = pytest.importorskip(
        "prefect_kubernetes.worker"
    ).KubernetesWorker.get_default_base_job_template()
    template["variables"]["properties"]["image"]["default"] = "theirs:1"
    pod = template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]
    pod |= {"priorityClassName": "low", "tolerations": [{"operator": "Exists"}]}
    pod["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    pod["containers"][0]["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    api.ask("POST", "/work_pools/", {"name": name, "type": "kubernetes", "base_job_template": template})

    status, said = deploy("--gpus", 1, "--store", "/data/store")
    assert status == 0
    assert "ignores these settings: tolerations" in said
    once = api.ask("GET", f"/work_pools/{name}")["base_job_template"]
    assert deploy("--gpus", 1, "--store", "/data/store")[0] == 0
    assert api.ask("GET", f"/work_pools/{name}")["base_job_template"] == once

    pod = pod_of(api.deployment(name))
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert (pod["priorityClassName"], pod["containers"][0]["image"]) == ("low", "theirs:1")
    assert [mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]] == ["/data", "/dev/shm"]


def test_a_docker_container_gets_its_gpus_limits_and_a_secret_from_a_block(deploy, api, name):
    from prefect.blocks.system import Secret

    worker = pytest.importorskip("prefect_docker.worker").DockerWorker
    Secret(value="hunter2").save(name)
    flags = (
        "--type docker --image mill:cuda --gpus 1 --cpus 2 --memory 1Gi --volume /mnt/a:/data --store /data/s"
    )
    assert deploy(*flags.split(), "--env", f"HF_TOKEN={{{{ prefect.blocks.secret.{name} }}}}") == (0, "")
    assert "hunter2" not in str(api.deployment(name))

    job = configuration_of(worker, api.deployment(name))
    assert (job.image, job.volumes, job.env["HF_TOKEN"]) == ("mill:cuda", ["/mnt/a:/data"], "hunter2")
    assert job.image_pull_policy == "IfNotPresent"
    docker = pytest.importorskip("docker")
    host = docker.types.HostConfig("1.45", mem_limit=job.mem_limit, **job.container_create_kwargs)
    assert (host["Memory"], host["NanoCpus"]) == (2**30, 2 * 10**9)
    assert [(each["Count"], each["Capabilities"]) for each in host["DeviceRequests"]] == [(1, [["gpu"]])]


@pytest.mark.parametrize(
    ("image", "policy"),
    [
        ("shardmill", "IfNotPresent"),
        ("shardmill:latest", "IfNotPresent"),
        ("localhost:5000/shardmill", "IfPossible"),
        ("localhost:5000/shardmill:1", "IfNotPresent"),
    ],
)
def test_a_docker_pool_runs_an_image_that_no_registry_has(image, policy):
    pytest.importorskip("prefect_docker")
    pool = Pool("cpu", "docker", base_job_template("docker"))
    assert pool.variables(Job(image=image))["image_pull_policy"] == policy
    pool.template["variables"]["properties"]["image_pull_policy"]["default"] = "Always"
    assert "image_pull_policy" not in pool.variables(Job(image=image))


def test_the_server_takes_a_reference_but_no_password_for_a_run(deploy, api, name):
    assert deploy("--set", "sources.0.uri=env://SHARDMILL_SECRET_PHOTOS") == (0, "")
    recipe = api.deployment(name)["parameters"]["recipe"]
    assert api.run(api.start(name))["parameters"]["recipe"]["sources"] == recipe["sources"]
    recipe["audit"]["avoid"] = [{"kind": "folder", "uri": "https://me:hunter2@example.com/a.zip"}]
    with pytest.raises(AssertionError, match="Prefect would store this secret"):
        api.start(name, parameters={"recipe": recipe})
    assert len(api.runs(name)) == 1


def test_deploying_again_follows_the_flags_and_keeps_what_was_set_in_the_ui(deploy, api, name):
    assert deploy("--cron", "0 2 * * *") == (0, "")
    first = api.deployment(name)
    path = f"/deployments/{first['id']}"
    api.ask("PATCH", f"{path}/schedules/{first['schedules'][0]['id']}", {"active": False})
    api.ask("PATCH", path, {"tags": ["vision"]})
    api.ask("POST", f"{path}/schedules", [{"schedule": {"cron": "0 0 1 1 *"}}])
    api.ask("POST", f"{path}/pause_deployment")
    api.ask("PATCH", f"/work_pools/{name}", {"concurrency_limit": 3})

    def schedules():
        return {each["schedule"]["cron"]: each["active"] for each in api.deployment(name)["schedules"]}

    assert deploy("--cron", "0 3 * * *", "--set", "select.per_class=5", "--cpus", 2) == (0, "")
    again = api.deployment(name)
    assert (again["id"], again["paused"], again["tags"]) == (first["id"], True, ["vision"])
    assert again["parameters"]["recipe"]["select"]["per_class"] == 5
    assert (again["global_concurrency_limit"]["limit"], again["pull_steps"]) == (1, STAY)
    assert schedules() == {"0 3 * * *": False, "0 0 1 1 *": True}
    assert api.ask("GET", f"/work_pools/{name}")["concurrency_limit"] == 3
    assert configuration_of(ProcessWorker, again).env["OMP_NUM_THREADS"] == "2"

    assert deploy() == (0, "")
    assert schedules() == {"0 0 1 1 *": True}
    status, said = deploy("--type", "docker", "--image", "mill")
    assert (status, "is of type process, not docker" in said) == (2, True)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--cron nightly", "not a cron expression"),
        ("--cron @daily --timezone Mars/Base", "not a time zone"),
        ("--timezone UTC", "give both"),
        ("--memory 8Gi", "--memory is for docker and kubernetes pools"),
        ("--type docker --image mill --memory 8", "not an amount of memory"),
        ("--type docker --image mill --secret aws", "--secret is for kubernetes pools"),
        ("--type kubernetes", "give --image"),
        ("--type kubernetes --image mill --store /tmp/store", "would be lost with each container"),
        ("--type docker --image mill --store /data-2 --volume /a:/data", "would be lost with each container"),
        ("--gpu-image mill", "name it with --gpu-pool"),
        ("--gpu-pool prefect-gpus", "can't name a work pool"),
        ("--env DEBUG", "name=value"),
        ("--env AWS_SECRET_ACCESS_KEY=hunter2", "holds a credential"),
        ("--env https_proxy=http://me:hunter2@127.0.0.1:1", "holds a credential"),
        ("--store s3://me:hunter2@bucket/store", "store holds a password"),
        ("--set sources.0.uri=s3://bucket/a.zip?token=hunter2", "write env://SHARDMILL_SECRET_SET_"),
        ("--env SHARDMILL_SECRET_A=https://example.com/hunter2/a.zip", "holds a credential"),
    ],
)
def test_bad_input_changes_nothing_on_the_server(deploy, api, name, flags, problem):
    status, said = deploy(*flags.split())
    assert status == 2
    assert problem in said
    assert "hunter2" not in said
    assert not api.ask("POST", "/work_pools/filter", {"work_pools": {"name": {"any_": [name]}}})


def test_paths_that_a_worker_may_lack_are_warned_of(deploy, name, tmp_path):
    status, said = deploy("--gpu-pool", f"{name}-gpu", "--store", tmp_path)
    assert (status, "both pools must see the same files" in said) == (0, True)
    flags = ["--gpu-pool", f"{name}-docker", "--gpu-type", "docker", "--image", "mill"]
    status, said = deploy(*flags, "--set", f"sources.0.uri={tmp_path}", "--set", "classes=[/m/01g317]")
    assert (status, f"sources.0.uri is {tmp_path}" in said) == (0, True)
    assert "/m/01g317" not in said


def test_deploy_needs_a_server(deploy):
    with temporary_settings({PREFECT_API_URL: ""}):
        status, said = deploy()
    assert (status, "set PREFECT_API_URL" in said) == (2, True)


def test_a_run_that_died_with_its_server_gives_up_its_slot(deploy, api, name):
    deploy()
    killed, waiting = api.start(name), api.start(name)
    for run in (killed, waiting):
        api.set_state(run, type="PENDING")
    assert api.run(waiting)["state_name"] == "AwaitingConcurrencySlot"
    with get_client(sync_client=True) as client:
        end_abandoned_runs(client, api.deployment(name)["id"])
    api.set_state(waiting, type="PENDING")
    assert [api.run(run)["state_name"] for run in (killed, waiting)] == ["Crashed", "Pending"]


def test_prefect_deploy_takes_the_shipped_file(api, tmp_path):
    for pool in ("shardmill-cpu", "shardmill-gpu"):
        template = ProcessWorker.get_default_base_job_template()
        api.ask("POST", "/work_pools/", {"name": pool, "type": "process", "base_job_template": template})
    (tmp_path / "prefect.yaml").write_text((files("shardmill.deployments") / "prefect.yaml").read_text())
    command = [sys.executable, "-m", "prefect", "--no-prompt", "deploy", "--all"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    deployment = api.deployment("flowers")
    recipe = Recipe.model_validate(deployment["parameters"]["recipe"])
    flow, name = recipe.compute.gpu_deployment.split("/")
    for each, flow_name in [(deployment, "shardmill"), (api.deployment(name, flow), flow)]:
        assert load_flow_from_entrypoint(each["entrypoint"]).name == flow_name
        assert each["pull_steps"] == STAY
        assert each["enforce_parameter_schema"] == (flow_name == "shardmill")
    assert deployment["global_concurrency_limit"]["limit"] == 1
    assert deployment["schedules"][0]["schedule"]["cron"] == "0 2 * * *"
