"""Work pools: what each is, what it needs to become, and whether a job fits it."""

import json
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, cast, get_args

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
from prefect.exceptions import ObjectNotFound

from shardmill.deployments.jobs import Job, job_variables
from shardmill.deployments.templates import PoolType, Template, base_job_template, completed, container_of
from shardmill.errors import InputError


@dataclass(frozen=True)
class Pool:
    """A pool as it will be. `stored` is the template that the server has, if it has the pool."""

    name: str
    type: PoolType
    template: Template
    stored: Template | None = None

    def variables(self, job: Job) -> dict[str, Any]:
        """The job's variables. Each replaces the pool's default, so lists and mappings take that in."""
        variables = job_variables(job, self.type)
        for name, value in variables.items():
            default = self.default(name)
            if isinstance(default, list) and isinstance(value, list):
                variables[name] = default + [each for each in value if each not in default]
            elif isinstance(default, dict) and name != "env":  # Prefect merges that one itself
                variables[name] = default | value
        if self.type == "docker" and not self.default("image_pull_policy"):
            variables["image_pull_policy"] = _pull_policy(job.image or self.default("image") or "")
        return variables

    def default(self, variable: str) -> Any:
        return self.template["variables"]["properties"].get(variable, {}).get("default")

    def ignored(self, job: Job) -> list[str]:
        """The job's variables that the template has no place for."""
        used = re.findall(r"{{\s*(\w+)\s*}}", json.dumps(self.template["job_configuration"]))
        return [name for name in job_variables(job, self.type) if name not in used]

    def has_image(self, job: Job) -> bool:
        return bool(job.image or self.default("image") or "image" in self.ignored(Job(image="any")))

    def reaches(self, path: str, job: Job) -> bool:
        """Whether a local path lies outside the job's container, and so outlives it."""
        if self.type == "process":
            return True
        if self.type == "docker":
            volumes = self.variables(job).get("volumes") or self.default("volumes") or []
            mounted = [volume.split(":")[1] for volume in volumes if ":" in volume]
        else:
            mounts = container_of(self.template).get("volumeMounts", [])
            if isinstance(mounts, str):
                mounts = self.default(mounts.strip("{} ")) or []
            mounted = [mount["mountPath"] for mount in mounts]
        return any(PurePosixPath(path).is_relative_to(folder) for folder in mounted)

    def save(self, client: SyncPrefectClient) -> None:
        if self.stored is None:
            client.create_work_pool(
                WorkPoolCreate(name=self.name, type=self.type, base_job_template=self.template)
            )
        elif self.stored != self.template:
            client.update_work_pool(self.name, WorkPoolUpdate(base_job_template=self.template))


def _pull_policy(image: str) -> str:
    """By default, the worker insists on pulling an image without a tag, even one that was built there."""
    repository, _, name = image.rpartition("/")
    return "IfPossible" if repository and name.partition(":")[2] in ("", "latest") else "IfNotPresent"


def find_pool(client: SyncPrefectClient, name: str, asked: PoolType | None, usual: PoolType) -> Pool:
    """The pool of that name, or a new one: of the type `asked` for, else of the `usual` one."""
    if not re.fullmatch(r"[^/%&<>?#]*\w[^/%&<>?#]*", name) or name.lower().startswith("prefect"):
        raise InputError(
            f"{name!r} can't name a work pool; use letters and dashes, and don't start with prefect."
        )
    try:
        stored = client.read_work_pool(name)
    except ObjectNotFound:
        return Pool(name, asked or usual, base_job_template(asked or usual))
    if stored.type not in ([asked] if asked else get_args(PoolType)):
        wanted = asked or "process, docker or kubernetes"
        raise InputError(f"The work pool {name} is of type {stored.type}, not {wanted}; name another pool.")
    pool_type, old = cast(PoolType, stored.type), stored.base_job_template
    return Pool(name, pool_type, completed(old, pool_type) if old else base_job_template(pool_type), old)
