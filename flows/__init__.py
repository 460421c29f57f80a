"""The Prefect flows, and `run`, which starts the main one from a script or a notebook."""

from shardmill.flows.outcome import RunResult
from shardmill.flows.starting import run

__all__ = ["RunResult", "run"]
