"""Why a URL gave no image. A reason never quotes the URL, which may hold a secret."""

import re
import time
from typing import Literal

RETRY_DAYS = 7
# How a site refuses during maintenance or a block, and also for good. The first release stored these texts.
MAY_LIFT = (
    r"^(HTTP 40[13]\b"
    r"|does not decode: (it is a web page|the file is empty|it is not an image))"
)


class Failure(Exception):
    """`again`: a later run tries again. `option`: changing this one would lift it."""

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

    def is_worth_retrying(self, failed_since: float) -> bool:
        """Whether a later run should try again, for a URL that has failed since that time."""
        recent = time.time() - failed_since < RETRY_DAYS * 86_400
        return self.again or (recent and bool(re.match(MAY_LIFT, self.reason)))


class Transient(Failure):
    """A failure that is worth another try in this run, after `wait` seconds if the server named any."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason, again=True)
        self.wait = wait
