"""Deployments on work pools. All is checked before anything on the server changes."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment

from shardmill.deployments.definitions import connected, dataset_deployment, gpu_deployment
from shardmill.deployments.jobs import Job
from shardmill.deployments.pools import Pool, find_pool
from shardmill.deployments.recipes import refuse_secrets, texts_of
from shardmill.deployments.schedules import set_schedule
from shardmill.deployments.templates import PoolType
from shardmill.errors import InputError
from shardmill.flows import server
from shardmill.recipe import Recipe

# With no pull step, Prefect copies a container's whole working directory before each run.
_STAY = [{"prefect.deployments.steps.set_working_directory": {"directory": "."}}]
_CONTAINERS = ("docker", "kubernetes")
# Other texts may start with a slash too, as Open Images' classes do.
_PATH_KEY = re.compile(r"(.*\.)?(uri|root|annotations|store|decisions|model|features)(\.\d+)?")
_ONLY_FOR = {
    "image": ("--image", _CONTAINERS),
    "memory": ("--memory", _CONTAINERS),
    "gpus": ("--gpus", _CONTAINERS),
    "namespace": ("--namespace", ("kubernetes",)),
    "service_account": ("--service-account", ("kubernetes",)),
    "secrets": ("--secret", ("kubernetes",)),
    "node_selector": ("--node-selector", ("kubernetes",)),
    "volumes": ("--volume", ("docker",)),
    "networks": ("--network", ("docker",)),
}


@dataclass(frozen=True)
class Place:
    """A pool by name, and what a run gets on it. An existing pool needs no `type`."""

    pool: str
    type: PoolType | None
    job: Job


@dataclass(frozen=True)
class Deployed:
    """`pools` holds the pool of each deployment, by its full name."""

    pools: dict[str, Pool]
    warnings: list[str]


def deploy(
    recipes: Sequence[Recipe], schedule: CronSchedule | None, main: Place, gpu: Place | None = None
) -> Deployed:
    if not server.is_configured():
        raise InputError(
            "Work pools need a Prefect server; set PREFECT_API_URL, or use `shardmill serve` on one machine."
        )
    for recipe in recipes:
        refuse_secrets(recipe)
    with connected() as client:
        main_pool = find_pool(client, main.pool, main.type, "process")
        placed = [(main_pool, main.job)]
        if gpu:
            pool = (
                main_pool if gpu.pool == main.pool else find_pool(client, gpu.pool, gpu.type, main_pool.type)
            )
            one_gpu = int(pool.type in _CONTAINERS)
            gpus = one_gpu if gpu.job.gpus is None else gpu.job.gpus
            placed.append((pool, dataclasses.replace(gpu.job, gpus=gpus)))
        warnings = list(dict.fromkeys(_check(recipes, placed)))
        for pool in {pool.name: pool for pool, _ in placed}.values():
            pool.save(client)

        pools = {}
        for recipe in recipes:
            if gpu:
                helper = gpu_deployment(client, recipe.name)
                _apply(client, helper, *placed[1])
                pools[helper.full_name] = placed[1][0]
                compute = recipe.compute.model_copy(update={"gpu_deployment": helper.full_name})
                recipe = recipe.model_copy(update={"compute": compute})
            deployment = dataset_deployment(client, recipe)
            set_schedule(client, _apply(client, deployment, *placed[0]), schedule)
            pools[deployment.full_name] = main_pool
    return Deployed(pools, warnings)


def _apply(client: SyncPrefectClient, deployment: RunnerDeployment, pool: Pool, job: Job) -> UUID:
    deployment.work_pool_name = pool.name
    deployment.job_variables = pool.variables(job)
    deployment_id = cast(UUID, deployment.apply())
    client.update_deployment(deployment_id, DeploymentUpdate(pull_steps=_STAY))
    return deployment_id


def _check(recipes: Sequence[Recipe], placed: list[tuple[Pool, Job]]) -> Iterator[str]:
    """Raises for what can't work, and yields a warning for what may not."""
    for setting, (flag, types) in _ONLY_FOR.items():
        takers = [pool for pool, job in placed if getattr(job, setting)]
        if takers and not any(pool.type in types for pool in takers):
            raise InputError(
                f"{flag} is for {' and '.join(types)} pools, and {takers[0].name} is a {takers[0].type} "
                "pool; leave it out, or give --type."
            )
    for pool, job in placed:
        if pool.type in _CONTAINERS and not pool.has_image(job):
            raise InputError(
                f"The {pool.type} pool {pool.name} needs an image that has shardmill; give --image."
            )
        if ignored := pool.ignored(job):
            yield f"The job template of {pool.name} ignores these settings: {', '.join(ignored)}."
    for recipe in recipes:
        yield from _check_paths(recipe, placed)


def _check_paths(recipe: Recipe, placed: list[tuple[Pool, Job]]) -> Iterator[str]:
    for key, path in texts_of(recipe):
        if not (_PATH_KEY.fullmatch(key) and path.startswith("/")):
            continue
        for pool, job in placed:
            if pool.reaches(path, job):
                continue
            mount = (
                "mount it with --volume" if pool.type == "docker" else "mount it in the pool's job template"
            )
            if key == "store":
                raise InputError(
                    f"The store {path} would be lost with each container of {pool.name}; "
                    f"give --store s3://BUCKET/PREFIX, or {mount}."
                )
            yield f"{recipe.name}: {key} is {path}. Unless the image of {pool.name} has it, {mount}."
        if len(placed) > 1 and all(pool.type == "process" for pool, _ in placed):
            yield f"{recipe.name}: {key} is {path}. The workers of both pools must see the same files there."
