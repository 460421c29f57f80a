"""Where the work runs. None of it changes the result."""

from pydantic import Field

from shardmill.recipe.base import Options


class Compute(Options):
    """Where the work runs. None of it changes the result."""

    workers: int | None = Field(None, ge=1)
    """Parts in progress at once on one machine. By default, one a core."""
    part_size: int = Field(1000, ge=1)
    """The most images that ingest or embed saves at once."""
    ray: str | None = None
    """A Ray cluster's address, such as auto or ray://head:10001."""
    gpu_deployment: str | None = Field(None, title="GPU deployment")
    """The deployment (flow/name) that runs embed and neighbors on a GPU pool. `deploy` sets it."""
