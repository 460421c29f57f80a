"""Base job templates: Prefect's own, with the variables that it lacks.

Prefect drops a job variable that the pool's template doesn't use, without a word.
"""

import copy
from pkgutil import resolve_name
from typing import Any, Literal

from shardmill.extras import require_extra

PoolType = Literal["process", "docker", "kubernetes"]
Template = dict[str, Any]

GPU = "nvidia.com/gpu"

_WORKERS = {
    "process": "prefect.workers.process:ProcessWorker",
    "docker": "prefect_docker.worker:DockerWorker",
    "kubernetes": "prefect_kubernetes.worker:KubernetesWorker",
}
_OBJECTS = {"type": "array", "items": {"type": "object"}}
_KUBERNETES_VARIABLES: dict[str, dict[str, Any]] = {
    "gpus": {"title": "GPUs", "description": f"How many {GPU} the pod gets.", "type": "integer"},
    "tolerations": {"title": "Tolerations", "description": "The taints that the pod accepts.", **_OBJECTS},
    "node_selector": {"title": "Node selector", "description": "Labels of the pod's node.", "type": "object"},
    "env_from": {"title": "Environment from", "description": "Secrets that become variables.", **_OBJECTS},
    "shm_size": {
        "title": "Shared memory",
        "description": "The most that /dev/shm holds. What it does hold counts as the pod's memory.",
        "type": "string",
        "default": "2Gi",
    },
    "security_context": {
        "title": "Security context",
        "description": "The container's. The default meets the restricted Pod Security Standard.",
        "type": "object",
        "default": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    },
}


def base_job_template(pool_type: PoolType) -> Template:
    """The template of a new pool."""
    if pool_type != "process":
        require_extra(pool_type, f"A {pool_type} pool")
    worker = resolve_name(_WORKERS[pool_type])
    template = completed(worker.get_default_base_job_template(), pool_type)
    if pool_type == "kubernetes":
        _add_security_context(template)
        template["variables"]["properties"]["finished_job_ttl"]["default"] = 24 * 3600
    elif pool_type == "docker":
        template["variables"]["properties"]["auto_remove"]["default"] = True
    return template


def completed(template: Template, pool_type: PoolType) -> Template:
    """A copy with what shardmill's jobs need. It only adds, so a pool's own edits stay."""
    template = copy.deepcopy(template)
    if pool_type == "kubernetes":
        _complete_kubernetes(template)
    elif pool_type == "docker":
        template["job_configuration"].setdefault("container_create_kwargs", "{{ container_create_kwargs }}")
        template["variables"]["properties"].setdefault(
            "container_create_kwargs", {"title": "Container Configuration", "type": "object"}
        )
    return template


def _complete_kubernetes(template: Template) -> None:
    pod = _pod(template)
    container = container_of(template)
    limits = container.setdefault("resources", {}).setdefault("limits", {})
    _add(template, limits, GPU, "gpus")
    _add(template, pod, "tolerations", "tolerations")
    _add(template, pod, "nodeSelector", "node_selector")
    _add(template, container, "envFrom", "env_from")
    volumes, mounts = pod.setdefault("volumes", []), container.setdefault("volumeMounts", [])
    are_lists = isinstance(volumes, list) and isinstance(mounts, list)
    if are_lists and "/dev/shm" not in str(mounts):
        volumes.append({"name": "shardmill-shm", "emptyDir": {"medium": "Memory"}})
        _add(template, volumes[-1]["emptyDir"], "sizeLimit", "shm_size")
        mounts.append({"name": "shardmill-shm", "mountPath": "/dev/shm"})


def _add_security_context(template: Template) -> None:
    # Only for new pools: the other jobs of an existing one may need root.
    _add(template, container_of(template), "securityContext", "security_context")


def container_of(template: Template) -> dict[str, Any]:
    return _pod(template)["containers"][0]


def _pod(template: Template) -> dict[str, Any]:
    return template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]


def _add(template: Template, place: Any, key: str, variable: str) -> None:
    if isinstance(place, dict) and key not in place:
        place[key] = f"{{{{ {variable} }}}}"
        template["variables"]["properties"].setdefault(
            variable, copy.deepcopy(_KUBERNETES_VARIABLES[variable])
        )
