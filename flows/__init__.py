"""The Prefect flows, and `run`, which starts the main one from a script or a notebook."""

import os

from shardmill.flows.starting import run
from shardmill.outcome import RunResult

# Prefect, which is not imported yet, reports its use to its makers unless this is set.
os.environ.setdefault("DO_NOT_TRACK", "1")

__all__ = ["RunResult", "run"]
