"""A process's place in a distributed job, and the version that the job agrees on."""

import re

import torch.distributed as distributed

from shardmill.errors import InputError
from shardmill.loaders.retrying import open_with_retries
from shardmill.store import files
from shardmill.store.versions import Version


def in_a_job() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank_and_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """What is not given is torch.distributed's, at this moment."""
    if world_size is None:
        world_size = distributed.get_world_size() if in_a_job() else 1
    if rank is None:
        if world_size != 1 and not in_a_job():
            # As rank 0, every process would take the same share, and none would take the rest.
            raise InputError(
                f"world_size is {world_size}, but no rank is known; give `rank`, or start a process group."
            )
        rank = 0 if world_size == 1 else distributed.get_rank()
    if not 0 <= rank < world_size:
        raise InputError(
            f"rank is {rank} and world_size is {world_size}; give a rank from 0 to world_size - 1."
        )
    return rank, world_size


def sibling(version: Version, name: str) -> Version:
    """Another version of the same dataset."""
    if name == version.version:
        return version
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise InputError(f"{name!r} is not the name of a version.")
    return open_with_retries(files.join(version.uri.rsplit("/", 1)[0], name))


def agreed(version: Version) -> Version:
    """The version that the first rank to ask saw as the latest.

    The job's key-value store settles it. A broadcast would hang whenever only some ranks open a loader.
    """
    if not in_a_job():
        return version
    store = distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
    name = store.compare_set(f"shardmill/{version.uri.rsplit('/', 1)[0]}", "", version.version)
    return sibling(version, name.decode())


def follows_latest(uri: str, version: Version) -> bool:
    """Whether `uri` named a dataset's folder, and not one version."""
    return not f"{files.absolute(uri)}/".startswith(f"{version.uri}/")
