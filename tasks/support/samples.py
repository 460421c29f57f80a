"""The reference that the public tasks take and return."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from shardmill.tasks.support import edits
from shardmill.tasks.support.stages import with_repair
from shardmill.tasks.support.state import RunState
from shardmill.tasks.support.table import under_public_names


# Not a dataclass, which Prefect would search field by field, and draw an edge from each.
class Samples:
    """A small reference to a run's sample table in the store. No method changes it."""

    def __init__(self, state: RunState) -> None:
        self.state = state

    def __repr__(self) -> str:
        stages = [entry for entry in self.state.trail if isinstance(entry, str)]
        return f"<Samples of {self.state.run.recipe.name} after {', '.join(stages)}>"

    def table(self) -> pa.Table:
        """A row for everything that was listed, with the columns of samples.parquet so far."""
        return with_repair(self.state, lambda state: under_public_names(state.table.so_far()))

    def drop(self, ids: Iterable[str] | pa.Array | pa.ChunkedArray, reason: str) -> "Samples":
        """Leave these samples out, as `filtered`. Those that failed or were filtered keep their reason."""
        listed = edits.id_array(ids)
        return Samples(with_repair(self.state, lambda state: edits.drop(state, listed, reason)))

    def with_columns(self, columns: Mapping[str, Any]) -> "Samples":
        """Add or replace columns of your own: each has a value for each row of `table()`, or values by id."""
        return Samples(with_repair(self.state, lambda state: edits.add_columns(state, columns)))
