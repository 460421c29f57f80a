"""The manifests on a real API server, with Prefect's own worker under the rights that they give it."""

import importlib.util
import json
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from prefect import get_client

from support.kubernetes import api_server
from support.runs import recipe_for, write_recipe
from support.servers import running, wait_until

MANIFESTS = Path(__file__).parents[2] / "infra" / "kubernetes"
TEMPLATE = MANIFESTS / "worker" / "job-template.json"
WORKER = "system:serviceaccount:shardmill:shardmill-worker"

pytestmark = pytest.mark.platform


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as api:
        api.kubectl("apply", "--kustomize", MANIFESTS / "worker")
        yield api


def rights_of(api, user, namespace="shardmill"):
    """What the API server says that a user may do, beyond what every account may."""

    def ask(name):
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
        review = json.dumps(review | {"spec": {"namespace": namespace}})
        answer = api.kubectl("create", f"--as={name}", "--validate=false", "-f-", "-ojson", input=review)
        rules = json.loads(answer)["status"]["resourceRules"]
        return {
            (verb, resource) for rule in rules for verb in rule["verbs"] for resource in rule["resources"]
        }

    return ask(user) - ask("system:serviceaccount:shardmill:nobody")


def test_the_shipped_job_template_is_the_one_in_the_code(capsys):
    runpy.run_path(str(MANIFESTS / "job_template.py"), run_name="__main__")
    assert json.loads(TEMPLATE.read_text()) == json.loads(capsys.readouterr().out), "run job_template.py"


@pytest.mark.parametrize("folder", ["worker", "server"])
def test_the_manifests_are_accepted_with_no_unknown_field_and_no_unsafe_pod(api, folder):
    api.kubectl("apply", "--kustomize", MANIFESTS / folder, "--validate=strict", "--warnings-as-errors")
    names = {each["metadata"]["name"] for each in api.get("deployments,statefulsets")}
    assert names >= {"shardmill-worker", *(["prefect-server", "postgres"] if folder == "server" else [])}


def test_the_namespace_refuses_a_pod_that_may_be_root(api):
    account = json.dumps({"spec": {"serviceAccountName": "shardmill-job"}})
    refusal = api.attempt("run", "plain", "--image=shardmill", f"--overrides={account}").stderr
    assert 'is forbidden: violates PodSecurity "restricted' in refusal


def test_the_worker_may_do_what_its_code_does_and_no_more(api):
    folder = Path(importlib.util.find_spec("prefect_kubernetes").origin).parent
    source = (folder / "worker.py").read_text() + (folder / "observer.py").read_text()
    resources = {"job": "jobs", "pod": "pods", "pod_log": "pods/log"}
    called = {
        ("get" if verb == "read" else verb, resources[kind])
        for verb, kind in re.findall(r"\.(\w+)_namespaced_(\w+)\(", source)
        if kind != "secret"  # only under settings that the manifests leave off
    }
    watched = {("watch", kind) for kind in re.findall(r'kopf\.on\.event\([^)]*?"(\w+)",\s*labels', source)}
    assert rights_of(api, WORKER) == called | watched
    assert rights_of(api, WORKER, "default") == set()
    assert rights_of(api, "system:serviceaccount:shardmill:shardmill-job") == set()


@pytest.fixture(scope="module")
def worker(api, prefect_server, tmp_path_factory):
    """The manifest's own command and variables, as its service account."""
    if Path("/var/run/secrets/kubernetes.io").exists():
        pytest.skip("inside a pod, Prefect's worker would use that pod's cluster")
    [deployment] = [each for each in api.get("deployments") if each["metadata"]["name"] == "shardmill-worker"]
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    # The health check would listen on a fixed port.
    arguments = [each for each in container["command"] + container["args"] if each != "--with-healthcheck"]
    arguments = [each.replace("/etc/shardmill", str(TEMPLATE.parent)) for each in arguments]
    token = api.kubectl("create", "token", "shardmill-worker").strip()
    env = {name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES_")}
    env |= {each["name"]: each.get("value", "shardmill") for each in container["env"]}
    env |= {"PREFECT_API_AUTH_STRING": os.environ["PREFECT_API_AUTH_STRING"]}
    env |= {"KUBECONFIG": str(api.config("worker", token))}
    env |= {"PREFECT_WORKER_QUERY_SECONDS": "2"}
    log = tmp_path_factory.mktemp("worker") / "log"
    with running([sys.executable, "-m", *arguments], log, env=env) as process:
        wait_until(lambda: "started!" in log.read_text() or process.poll() is not None, "the worker", 300)
        assert process.poll() is None, log.read_text()
        yield log
        process.kill()


def test_prefects_worker_starts_a_job_that_asks_for_a_gpu_only_for_the_gpu_stages(api, worker, tmp_path):
    from shardmill.cli import main

    recipe = write_recipe(tmp_path / "recipe.json", recipe_for("s3://images/photos", "s3://bucket/store"))
    flags = "--pool shardmill --gpu-pool shardmill --namespace shardmill --service-account shardmill-job"
    flags += " --image shardmill --cpus 4 --memory 8Gi --gpus 1 --gpu-cpus 7 --gpu-memory 24Gi"
    main(["deploy", str(recipe), *flags.split()])
    with get_client(sync_client=True) as client:
        runs = {}
        for flow in ("shardmill", "shardmill-features"):
            deployment = client.read_deployment_by_name(f"{flow}/photos")
            runs[flow] = client.create_flow_run_from_deployment(deployment.id).id
        wait_until(lambda: len(api.get("jobs")) == 2, f"two jobs (see {worker})", 300)
        jobs = {job["metadata"]["labels"]["prefect.io/flow-name"]: job for job in api.get("jobs")}
        cpu, gpu = (jobs[flow]["spec"]["template"] for flow in runs)

        limits = [pod["spec"]["containers"][0]["resources"]["limits"] for pod in (cpu, gpu)]
        assert limits == [
            {"cpu": "4", "memory": "8Gi"},
            {"cpu": "7", "memory": "24Gi", "nvidia.com/gpu": "1"},
        ]
        assert "tolerations" not in cpu["spec"]
        assert [each["key"] for each in gpu["spec"]["tolerations"]] == ["nvidia.com/gpu"]
        assert gpu["spec"]["serviceAccountName"] == "shardmill-job"
        assert os.environ["PREFECT_API_AUTH_STRING"] not in json.dumps(jobs)
        assert "PREFECT_API_AUTH_STRING" in json.dumps(gpu)
        # Pod Security judges pods, which the job controller would make.
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": gpu["metadata"] | {"name": "gpu"},
            "spec": gpu["spec"],
        }
        api.kubectl("create", "-f-", input=json.dumps(pod))

        for run in runs.values():
            client.delete_flow_run(run)
        for flow in runs:
            client.delete_deployment(client.read_deployment_by_name(f"{flow}/photos").id)

    requests = api.requests_of(WORKER)
    assert requests >= {("create", "jobs", 201), ("watch", "jobs", 200), ("watch", "pods", 200)}
    assert [request for request in requests if request[2] == 403] == []
