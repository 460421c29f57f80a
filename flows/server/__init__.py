"""The Prefect server that a run talks to: the configured one, or else an embedded one."""

from shardmill.flows.server.lifecycle import Server, answering, embedded, is_configured, start_early

__all__ = ["Server", "answering", "embedded", "is_configured", "start_early"]
