"""One Prefect task for each stage, for flows of your own. Each takes and returns `Samples`."""

import os

# Prefect reports its use to its makers unless this is set.
os.environ.setdefault("DO_NOT_TRACK", "1")

from shardmill.tasks.audit import audit
from shardmill.tasks.embed import embed
from shardmill.tasks.ingest import ingest
from shardmill.tasks.list_sources import list_sources
from shardmill.tasks.neighbors import neighbors
from shardmill.tasks.publish import publish
from shardmill.tasks.select import select
from shardmill.tasks.steps import apply_steps
from shardmill.tasks.support.samples import Samples
from shardmill.tasks.write import write

__all__ = [
    "Samples",
    "apply_steps",
    "audit",
    "embed",
    "ingest",
    "list_sources",
    "neighbors",
    "publish",
    "select",
    "write",
]
