"""Duplicates, leaks between splits, wrong labels and outliers, and the decisions that overrule them."""

from shardmill.audit.auditor import VERSION, audit
from shardmill.audit.decisions import apply_decisions, read_decisions
from shardmill.audit.evidence import Evidence, Findings
from shardmill.audit.rows import INPUT_COLUMNS

__all__ = ["INPUT_COLUMNS", "VERSION", "Evidence", "Findings", "apply_decisions", "audit", "read_decisions"]
