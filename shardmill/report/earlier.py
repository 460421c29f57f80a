"""The decisions of earlier rounds, which a download from the report must hold too."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.report.inputs import DecisionLine
from shardmill.store.files import redact

_REVIEWER = r"^(Kept|Dropped) by a reviewer( as '.*')?\.$"


def applied_decisions(samples: pa.Table) -> list[tuple[str, str, str, str]]:
    """The id, decision, label and reviewer's reason of each sample that a decision acted on."""
    decided = samples.select(["id", "decision", "label", "status", "reason"])
    decided = decided.filter(decided["decision"].is_valid())
    # Where select then left a sample out, the reason is select's.
    is_reviewers = pc.or_(pc.equal(decided["decision"], "drop"), pc.equal(decided["status"], "kept"))
    reasons = pc.if_else(is_reviewers, pc.replace_substring_regex(decided["reason"], _REVIEWER, ""), "")
    return [
        (row["id"], row["decision"], row["label"] if row["decision"] == "relabel" else "", reason or "")
        for row, reason in zip(decided.to_pylist(), reasons.to_pylist(), strict=True)
    ]


def earlier_rounds(samples: pa.Table, lines: Sequence[DecisionLine] | None) -> dict[str, Any]:
    """`lines` are the file's. `applied` has what they came to for samples that they name by another way."""
    applied = applied_decisions(samples)
    if lines is None:
        return {"lines": applied, "applied": []}
    written = [(redact(name), decision, label or "", reason or "") for name, decision, label, reason in lines]
    last = {line[0]: line[:3] for line in written}
    return {"lines": written, "applied": [line[:3] for line in applied if last.get(line[0]) != line[:3]]}
