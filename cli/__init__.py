"""The `shardmill` command."""

from shardmill.cli.app import main

__all__ = ["main"]
