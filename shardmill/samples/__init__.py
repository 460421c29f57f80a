"""The tables that stages meet in."""
