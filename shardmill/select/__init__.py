"""Filters, then balancing: which of the audited samples are written, and how often."""

from shardmill.select.conditions import named_columns
from shardmill.select.selector import INPUT_COLUMNS, VERSION, Selection, select

__all__ = ["INPUT_COLUMNS", "VERSION", "Selection", "named_columns", "select"]
