"""The errors that shardmill raises on purpose. Each message is fit to show without a traceback."""


class ShardmillError(Exception):
    """A failure whose message says its cause. The command exits with status 1."""


class InputError(ShardmillError, ValueError):
    """Bad input: the message names the file or field, and the fix. The command exits with status 2."""


class DamagedError(ShardmillError):
    """Stored bytes are missing, or are not the ones that were recorded."""

    def __init__(self, uri: str, problem: str) -> None:
        super().__init__(uri, problem)
        self.uri = uri
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.uri} {self.problem}"
