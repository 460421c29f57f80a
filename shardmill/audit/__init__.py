"""Duplicates, leaks, look-alikes, wrong labels and outliers, and the decisions that overrule them."""

from shardmill.audit.auditor import VERSION, audit
from shardmill.audit.backstop import check_losses, count_losses
from shardmill.audit.cache import VerdictCache
from shardmill.audit.decisions import apply_decisions, read_decisions
from shardmill.audit.evidence import Evidence, Findings
from shardmill.audit.memo import Memo
from shardmill.audit.rows import INPUT_COLUMNS

__all__ = [
    "INPUT_COLUMNS",
    "VERSION",
    "Evidence",
    "Findings",
    "Memo",
    "VerdictCache",
    "apply_decisions",
    "audit",
    "check_losses",
    "count_losses",
    "read_decisions",
]
