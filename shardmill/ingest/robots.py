"""A site's opt-outs: robots.txt and the X-Robots-Tag header."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable

from protego import Protego
from yarl import URL

from shardmill.ingest.failures import Failure

AGENT = "shardmill"
# RFC 9309 asks that at least 500 KiB be read.
ROBOTS_BYTES = 512 << 10
_SITES_KEPT = 4096
_RULES_SECONDS = 24 * 3600
_OUTAGE_SECONDS = 60
_OPT_OUTS = ("noai", "noimageai", "noindex", "noimageindex", "none")
_RULES_WITH_VALUES = ("unavailable_after", "max-snippet", "max-image-preview", "max-video-preview")
_LIFT = "download.obey_robots is on"

# A site's rules, None if it has none, or why none of its URLs can be tried now.
_Rules = Protego | Failure | None


def check_tags(headers: Iterable[str]) -> None:
    """Refuse a response whose X-Robots-Tag headers opt out, for every agent or for this one."""
    for header in headers:
        agent = AGENT
        for rule in header.lower().split(","):
            name, colon, rest = (part.strip() for part in rule.partition(":"))
            if colon and name not in _RULES_WITH_VALUES and " " not in name:
                agent, name = name, rest
            if agent in (AGENT, "*") and name in _OPT_OUTS:
                raise Failure(f"opts out with X-Robots-Tag: {name} ({_LIFT})", option="obey_robots")


class Robots:
    """Each site's robots.txt, fetched once however many URLs wait for it."""

    def __init__(self, fetch: Callable[[URL], Awaitable[bytes]]) -> None:
        self._fetch = fetch
        self._sites: OrderedDict[tuple[object, ...], asyncio.Task[tuple[_Rules, float]]] = OrderedDict()

    async def check(self, url: URL) -> None:
        site = (url.scheme, url.raw_host, url.port)
        task = self._sites.pop(site, None)
        if task is None or (task.done() and task.result()[1] < time.monotonic()):
            task = asyncio.create_task(self._load(url.with_path("/robots.txt")))
        self._sites[site] = task
        if len(self._sites) > _SITES_KEPT:
            self._sites.popitem(last=False)
        # Shielded, because another part may be waiting for it when this one is cancelled.
        rules, _ = task.result() if task.done() else await asyncio.shield(task)
        if isinstance(rules, Failure):
            raise Failure(rules.reason, again=True)
        if rules and not rules.can_fetch(f"http://site{url.raw_path_qs}", AGENT):
            raise Failure(f"robots.txt disallows it ({_LIFT})", option="obey_robots")

    async def _load(self, url: URL) -> tuple[_Rules, float]:
        """The rules, and when they expire. As RFC 9309 has it, a 4xx allows all and an outage nothing."""
        rules = None
        try:
            text = await self._fetch(url)
            if len(text) > ROBOTS_BYTES:
                # Half a line would be another rule: "Disallow: /a" cut short disallows everything.
                text = b"".join(text[:ROBOTS_BYTES].splitlines(keepends=True)[:-1])
            rules = Protego.parse(text.decode("utf-8-sig", errors="replace"))
        except Failure as failure:
            if failure.again:
                return Failure(f"{failure.reason} (for robots.txt)"), time.monotonic() + _OUTAGE_SECONDS
        return rules, time.monotonic() + _RULES_SECONDS
