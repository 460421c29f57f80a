"""Which of a recipe's sources each row of a sample table came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.samples.codes import encode, equals
from shardmill.samples.schema import AVOID
from shardmill.sources.tables.in_memory import shown
from shardmill.store import files

SOURCE_COLUMNS = ("source_name", "position", "split")


@dataclass(frozen=True)
class SourceRows:
    """One of `sources` or of `audit.avoid`: its options as JSON, and its rows."""

    options: Mapping[str, Any]
    rows: slice
    name: str
    avoided: bool

    @property
    def place(self) -> tuple[Any, ...]:
        """Where its data lies. A query is left out, since a signature changes from night to night."""
        uris = (shown(str(self.options.get(key))) for key in ("uri", "annotations", "config"))
        return self.avoided, self.options["kind"], *(uri.partition("?")[0] for uri in uris)

    @property
    def location(self) -> str:
        return files.redact(
            shown(str(self.options.get("annotations") or self.options.get("uri") or self.name))
        )

    def __str__(self) -> str:
        return f"{'The audit.avoid source' if self.avoided else 'The source'} {self.location}"


def source_rows(samples: pa.Table, counts: Mapping[str, int], recipe: Mapping[str, Any]) -> list[SourceRows]:
    """Sources follow one another in the recipe's order, and those that the audit avoids come last."""
    own = len(samples) - int(equals(samples["split"], AVOID).sum())
    names, positions = encode(samples["source_name"])[0], samples["position"].to_numpy()
    restarts = np.flatnonzero((np.diff(names) != 0) | (np.diff(positions) <= 0)) + 1
    # Sources with the same name and file name share a count.
    counted = len(counts) == len(recipe["sources"]) and sum(counts.values()) == own
    starts = np.cumsum(list(counts.values()))[:-1] if counted else restarts[restarts < own]
    return [
        *_cut(samples, recipe["sources"], [0, *starts], own, avoided=False),
        *_cut(
            samples, recipe["audit"]["avoid"], [own, *restarts[restarts > own]], len(samples), avoided=True
        ),
    ]


def _cut(
    samples: pa.Table, sources: list[Any], starts: list[int], end: int, *, avoided: bool
) -> list[SourceRows]:
    starts = starts[: len(sources)]
    return [
        SourceRows(options, slice(start, stop), samples["source_name"][start].as_py(), avoided)
        for options, start, stop in zip(sources, starts, [*starts[1:], end], strict=False)
        if start < stop
    ]
