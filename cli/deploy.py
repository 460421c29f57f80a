"""shardmill deploy"""

import dataclasses
import shlex
import sys
from typing import Annotated, Literal

from cyclopts import Group, Parameter, validators

from shardmill.cli.printing import print_facts, print_line
from shardmill.cli.run import Overrides
from shardmill.errors import InputError

_JOB, _GPU = Group.create_ordered("Each run"), Group.create_ordered("The GPU stages, on a pool of their own")
_KUBERNETES, _DOCKER = Group.create_ordered("Kubernetes"), Group.create_ordered("Docker")

PoolType = Literal["process", "docker", "kubernetes"] | None
Cpus = Annotated[float | None, Parameter(validator=validators.Number(gt=0, lte=4096))]
Texts = Annotated[list[str] | None, Parameter(json_list=False)]


def deploy(
    *recipes: str,
    pool: str,
    type: PoolType = None,
    store: str | None = None,
    overrides: Overrides = None,
    cron: str | None = None,
    timezone: str | None = None,
    image: Annotated[str | None, Parameter(group=_JOB)] = None,
    cpus: Annotated[Cpus, Parameter(group=_JOB)] = None,
    memory: Annotated[str | None, Parameter(group=_JOB)] = None,
    gpus: Annotated[int | None, Parameter(group=_JOB, validator=validators.Number(gte=0))] = None,
    env: Annotated[Texts, Parameter(group=_JOB)] = None,
    gpu_pool: Annotated[str | None, Parameter(group=_GPU)] = None,
    gpu_type: Annotated[PoolType, Parameter(group=_GPU)] = None,
    gpu_image: Annotated[str | None, Parameter(group=_GPU)] = None,
    gpu_cpus: Annotated[Cpus, Parameter(group=_GPU)] = None,
    gpu_memory: Annotated[str | None, Parameter(group=_GPU)] = None,
    gpu_node_selector: Annotated[Texts, Parameter(group=_GPU)] = None,
    namespace: Annotated[str | None, Parameter(group=_KUBERNETES)] = None,
    service_account: Annotated[str | None, Parameter(group=_KUBERNETES)] = None,
    secret: Annotated[Texts, Parameter(group=_KUBERNETES)] = None,
    node_selector: Annotated[Texts, Parameter(group=_KUBERNETES)] = None,
    volume: Annotated[Texts, Parameter(group=_DOCKER)] = None,
    network: Annotated[Texts, Parameter(group=_DOCKER)] = None,
) -> None:
    """Put recipes on the work pools of the Prefect server at PREFECT_API_URL. It is safe to run again.

    Parameters
    ----------
    recipes
        Recipe files, or folders of images. Each becomes a deployment with the recipe's name.
    pool
        The work pool. It is created if it is missing.
    type
        The pool's type. By default an existing pool's own, and process for a new one.
    store
        Where results go, such as s3://bucket/prefix. Every worker must reach it.
    overrides
        Change one key of every recipe, such as select.per_class=100.
    cron
        When to run, such as '0 2 * * *'. Without it, runs start only when asked for.
    timezone
        The time zone of --cron, such as Europe/Paris. By default UTC.
    image
        A container image that has shardmill.
    cpus
        The cores that a run gets. It also sets OMP_NUM_THREADS.
    memory
        The memory that a container gets, such as 16Gi.
    gpus
        The GPUs that a container gets. With --gpu-pool, only that pool's get any, by default 1.
    env
        An environment variable, as NAME=value. A credential's value must name a Prefect block.
    gpu_pool
        The pool for embed and neighbors. A run goes there only when they have work to do.
    gpu_type
        Its type. By default an existing pool's own, and that of --pool for a new one.
    gpu_image
        Its image. By default --image.
    gpu_cpus
        Its cores. By default --cpus.
    gpu_memory
        Its memory. By default --memory.
    gpu_node_selector
        A label that its nodes must have, as name=value.
    namespace
        The namespace of the jobs.
    service_account
        The service account of the jobs, which may carry a cloud role.
    secret
        A Kubernetes secret whose keys become environment variables.
    node_selector
        A label that the nodes of --pool must have, as name=value.
    volume
        A mount, as /on/host:/in/container.
    network
        A Docker network to join.
    """
    if not recipes:
        raise InputError("Name at least one recipe to deploy.")
    if not gpu_pool and any([gpu_type, gpu_image, gpu_cpus, gpu_memory, gpu_node_selector]):
        raise InputError("The --gpu- settings are those of a second pool; name it with --gpu-pool.")
    from shardmill.deployments import deploying
    from shardmill.deployments.jobs import Job
    from shardmill.deployments.recipes import load_recipes
    from shardmill.deployments.schedules import cron_schedule

    job = Job(
        image=image,
        cpus=cpus,
        memory=memory,
        gpus=None if gpu_pool else gpus,
        env=_pairs("--env", env),
        namespace=namespace,
        service_account=service_account,
        secrets=secret or (),
        node_selector=_pairs("--node-selector", node_selector),
        volumes=volume or (),
        networks=network or (),
    )
    gpu_job = dataclasses.replace(
        job,
        image=gpu_image or image,
        cpus=gpu_cpus or cpus,
        memory=gpu_memory or memory,
        gpus=gpus,
        node_selector=_pairs("--gpu-node-selector", gpu_node_selector),
    )
    deployed = deploying.deploy(
        load_recipes(recipes, overrides or (), store),
        cron_schedule(cron, timezone),
        deploying.Place(pool, type, job),
        deploying.Place(gpu_pool, gpu_type, gpu_job) if gpu_pool else None,
    )
    for warning in deployed.warnings:
        print(f"shardmill: {warning}", file=sys.stderr)
    print_facts((name, f"on the {each.type} pool {each.name}") for name, each in deployed.pools.items())
    print_line("Each pool needs a worker:")
    for name in dict.fromkeys(each.name for each in deployed.pools.values()):
        print_line(f"  prefect worker start --pool {shlex.quote(name)}")


def _pairs(flag: str, given: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in given or ()]
    if not all(name and equals for name, equals, _ in pairs):
        raise InputError(f"{flag} needs the form name=value.")
    return {name: value for name, _, value in pairs}
