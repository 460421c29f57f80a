"""Steps: functions of the user's that add columns to the table, and the two that ship with shardmill."""

from shardmill.steps.shipped.classifying import classifier
from shardmill.steps.shipped.prompting import prompts

__all__ = ["classifier", "prompts"]
