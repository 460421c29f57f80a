"""A recipe's deployments. They name their flows by module, so a worker needs only shardmill installed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import httpx
from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.types.entrypoint import EntrypointType

import shardmill
from shardmill.errors import ShardmillError
from shardmill.flows import server
from shardmill.flows.features import features
from shardmill.flows.pipeline import build
from shardmill.recipe import Recipe


@contextlib.contextmanager
def connected() -> Iterator[SyncPrefectClient]:
    """A client of the configured server, whose refusals are errors fit to show."""
    with server.answering(), get_client(sync_client=True) as client:
        try:
            yield client
        except DeploymentApplyError as error:
            # Prefect's wrapping quotes the whole recipe.
            if isinstance(error.__cause__, httpx.HTTPStatusError):
                raise error.__cause__ from None
            raise ShardmillError(f"The Prefect server refused the deployment: {error}") from error


def dataset_deployment(client: SyncPrefectClient, recipe: Recipe) -> RunnerDeployment:
    deployment = _deployment(client, build, recipe.name)
    deployment.description = (
        f"Builds the dataset `{recipe.name}`. Custom run changes the recipe for one run, "
        "which moves `latest` unless you choose **Try without publishing**."
    )
    # Prefect would put it below the whole recipe.
    deployment._parameter_openapi_schema.properties["until"] |= {"title": "Publish or try", "position": -1}
    deployment.parameters = {"recipe": recipe.model_dump(mode="json")}
    deployment.concurrency_limit = 1
    return deployment


def gpu_deployment(client: SyncPrefectClient, name: str) -> RunnerDeployment:
    deployment = _deployment(client, features, name)
    deployment.description = f"Embed and neighbors for `{name}`, whose runs start this when they need it."
    # Its request is private, so a later release may send one that the stored schema would refuse.
    deployment.enforce_parameter_schema = False
    return deployment


def _deployment(client: SyncPrefectClient, flow: Flow[..., Any], name: str) -> RunnerDeployment:
    try:
        paused = client.read_deployment_by_name(f"{flow.name}/{name}").paused
    except ObjectNotFound:
        paused = False
    deployment = RunnerDeployment.from_flow(
        flow, name, version=shardmill.__version__, paused=paused, entrypoint_type=EntrypointType.MODULE_PATH
    )
    # Prefect updates only the fields that were set, and these two would wipe what was added in the UI.
    deployment.model_fields_set.difference_update({"tags", "schedules"})
    return deployment
