"""What stops a run from publishing a gutted dataset."""

from shardmill.guard.failures import FAILURE_COLUMNS, check_failures, check_something_is_left
from shardmill.guard.losses import Snapshot, losses, losses_by_count, snapshot_of

__all__ = [
    "FAILURE_COLUMNS",
    "Snapshot",
    "check_failures",
    "check_something_is_left",
    "losses",
    "losses_by_count",
    "snapshot_of",
]
