"""The columns that the audit writes, gathered finding by finding."""

import numpy as np
import pyarrow as pa

from shardmill.samples.codes import Column, equals, replace
from shardmill.samples.schema import AUDITED, with_columns

_FLAGS = ("duplicate", "leak", "lookalike", "mislabeled", "outlier", "miscaptioned")


class AuditColumns:
    """A row's first finding that drops it gives its status and reason; while it stays, its first finding."""

    def __init__(self, samples: pa.Table, droppable: np.ndarray) -> None:
        self._samples, self._droppable = samples, droppable
        self._status, self._reason = samples["status"], samples["reason"]
        self.kept = equals(self._status, "kept")
        self._flags = np.zeros((len(samples), len(_FLAGS)), bool)
        self._partner = np.full(len(samples), -1)
        self._columns: dict[str, Column] = {
            field.name: pa.nulls(len(samples), field.type) for field in AUDITED
        }

    def add(
        self,
        rows: np.ndarray,
        flag: str | None,
        status: str | None,
        reason: Column | str,
        partner: np.ndarray | None = None,
    ) -> None:
        """Record a finding on these rows, which ascend. Those that may be dropped get the status."""
        goes = self.kept[rows] & self._droppable[rows] & (status is not None)
        speaks = goes | (self.kept[rows] & ~self._flags[rows].any(1))
        if partner is not None:
            names = speaks | (self._partner[rows] < 0)
            self._partner[rows[names]] = partner[names]
        if speaks.any():
            said = reason if isinstance(reason, str) else reason.filter(speaks)
            self._reason = replace(self._reason, rows[speaks], said)
        if status:
            self._status = replace(self._status, rows[goes], status)
            self.kept[rows[goes]] = False
        if flag:
            self._flags[rows, _FLAGS.index(flag)] = True

    def set(self, name: str, column: Column) -> None:
        self._columns[name] = column

    def table(self) -> pa.Table:
        offsets = np.concatenate([[0], self._flags.sum(1).cumsum()], dtype=np.int32)
        flags = pa.ListArray.from_arrays(offsets, pa.array(_FLAGS).take(self._flags.nonzero()[1]))
        partner = self._samples["id"].take(pa.array(self._partner, mask=self._partner < 0))
        said = {"status": self._status, "reason": self._reason, "flags": flags, "duplicate_of": partner}
        return with_columns(self._samples, self._columns | said)
