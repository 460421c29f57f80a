"""Why a URL gave no image. A reason never quotes the URL, which may hold a secret."""

from typing import Literal


class Failure(Exception):
    """`again`: it may pass, so a later run tries again. `option`: changing this one would lift it."""

    def __init__(
        self,
        reason: str,
        *,
        again: bool = False,
        option: Literal["allow_private", "obey_robots", "max_bytes"] | None = None,
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.again = again
        self.option = option


class Passing(Failure):
    """A failure that is worth another try in this run, after `wait` seconds if the server named any."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason, again=True)
        self.wait = wait
