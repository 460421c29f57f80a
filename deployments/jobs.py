"""What a run gets on a work pool, and how each type of pool is told."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ByteSize, TypeAdapter

from shardmill.deployments.templates import GPU, PoolType
from shardmill.errors import InputError
from shardmill.recipe.secrets import PREFIX
from shardmill.store.files import redact

_MEMORY = re.compile(r"(\d+(?:\.\d+)?) ?([MGT])(i?)B?", re.IGNORECASE)
_CREDENTIAL = re.compile(r"(^|_)(SECRET|TOKEN|PASSWORD|KEY|KEY_ID|AUTH_STRING)$", re.IGNORECASE)
_BLOCK = re.compile(r"{{\s*prefect\.blocks\.[\w.-]+\s*}}")


@dataclass(frozen=True)
class Job:
    """What is left out stays as the pool has it. `secrets` are the names of Kubernetes secrets."""

    image: str | None = None
    cpus: float | None = None
    memory: str | None = None
    gpus: int | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    namespace: str | None = None
    service_account: str | None = None
    secrets: Sequence[str] = ()
    node_selector: Mapping[str, str] = field(default_factory=dict)
    volumes: Sequence[str] = ()
    networks: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.memory is not None:
            _quantity(self.memory)
        for name, value in self.env.items():
            is_credential = _CREDENTIAL.search(name) or name.startswith(PREFIX) or redact(value) != value
            if is_credential and not _BLOCK.fullmatch(value):
                raise InputError(
                    f"--env {name} holds a credential, which anyone who opens the UI could read; keep it in "
                    f"a Secret block, and give --env '{name}={{{{ prefect.blocks.secret.NAME }}}}'."
                )


def job_variables(job: Job, pool_type: PoolType) -> dict[str, Any]:
    """The variables of a deployment, for a pool with the template that `base_job_template` gives."""
    # A container sees all of its machine's cores, and a thread for each would only be throttled.
    threads = {"OMP_NUM_THREADS": str(math.ceil(job.cpus))} if job.cpus else {}
    variables: dict[str, Any] = {"env": {"DO_NOT_TRACK": "1", **threads, **job.env}}
    if pool_type == "kubernetes":
        variables |= _for_kubernetes(job)
    elif pool_type == "docker":
        variables |= _for_docker(job)
    return {name: value for name, value in variables.items() if value}


def _for_kubernetes(job: Job) -> dict[str, Any]:
    cpus, memory = job.cpus and f"{job.cpus:g}", job.memory and _quantity(job.memory)
    return {
        "image": job.image,
        "namespace": job.namespace,
        "service_account_name": job.service_account,
        "cpu_request": cpus,
        "cpu_limit": cpus,
        "memory_request": memory,
        "memory_limit": memory,
        "gpus": job.gpus,
        "tolerations": job.gpus and [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}],
        "node_selector": dict(job.node_selector),
        "env_from": [{"secretRef": {"name": name}} for name in job.secrets],
    }


def _for_docker(job: Job) -> dict[str, Any]:
    container: dict[str, Any] = {"shm_size": "2g", "init": True}
    if job.cpus:
        container["nano_cpus"] = round(job.cpus * 1e9)
    if job.gpus:
        container["device_requests"] = [{"Driver": "nvidia", "Count": job.gpus, "Capabilities": [["gpu"]]}]
    memory = job.memory and str(int(TypeAdapter(ByteSize).validate_python(f"{_quantity(job.memory)}B")))
    return {
        "image": job.image,
        "mem_limit": memory,
        "volumes": list(job.volumes),
        "networks": list(job.networks),
        "container_create_kwargs": container,
    }


def _quantity(memory: str) -> str:
    """A size as Kubernetes spells it. There, 16m would be thousandths of a byte."""
    if not (found := _MEMORY.fullmatch(memory.strip())) or not float(found[1]):
        raise InputError(f"{memory!r} is not an amount of memory; write it like 16Gi or 16GB.")
    return f"{found[1]}{found[2].upper()}{found[3].lower()}"
