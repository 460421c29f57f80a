"""Takedowns: removing an image from a store for good."""

from shardmill.takedown.execution import forget
from shardmill.takedown.planning import Plan, plan_takedown

__all__ = ["Plan", "forget", "plan_takedown"]
