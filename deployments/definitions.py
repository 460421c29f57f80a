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
    server.check_configured()
    with get_client(sync_client=True) as client:
        try:
            yield client
        except httpx.HTTPStatusError as error:
            answer = error.response
            problem = "check PREFECT_API_AUTH_STRING" if answer.status_code in (401, 403) else answer.text
            raise ShardmillError(
                f"The Prefect server at {client.api_url} answered {answer.status_code}: {problem}."
            ) from error
        except DeploymentApplyError as error:
            raise ShardmillError(f"The Prefect server refused the deployment: {error}") from error


def dataset_deployment(client: SyncPrefectClient, recipe: Recipe) -> RunnerDeployment:
    deployment = _deployment(client, build, recipe.name)
    deployment.description = f"Builds the dataset `{recipe.name}`. Custom run changes the recipe for one run."
    deployment.parameters = {"recipe": recipe.model_dump(mode="json")}
    deployment.concurrency_limit = 1
    return deployment


def gpu_deployment(client: SyncPrefectClient, name: str) -> RunnerDeployment:
    deployment = _deployment(client, features, name)
    deployment.description = f"Embed and neighbors for `{name}`, whose runs start this when they need it."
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
