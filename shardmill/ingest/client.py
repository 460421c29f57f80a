"""Fetching one URL, within the limits that all of a process's downloads share."""

import asyncio
import contextlib
import errno
import random
import socket
import ssl
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

import aiohttp
import httpx
from aiohttp.http import HttpProcessingError
from aiohttp.resolver import ThreadedResolver
from yarl import URL

from shardmill import __version__
from shardmill.ingest.addresses import Proxies, PublicResolver, check_literal, parse_url
from shardmill.ingest.answers import Body, has_complete_file, request_failure, status_failure
from shardmill.ingest.connector import Connector
from shardmill.ingest.failures import Failure, Transient
from shardmill.ingest.robots import AGENT, ROBOTS_BYTES, Robots, check_tags
from shardmill.ingest.shortages import connections_allowed, is_shortage, shortage_error
from shardmill.recipe.stages import Download

MOST_REDIRECTS = 10
FIRST_BACKOFF = 0.5
# A server that asks for a longer wait is left to a later run.
LONGEST_WAIT = 60
# How long a request waits out a shortage on this machine before the run ends.
SHORTAGE_SECONDS = 60
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "User-Agent": f"{AGENT}/{__version__} (image dataset builder)",
    "Accept": "image/jpeg,image/png,*/*;q=0.8",
    "Accept-Encoding": "identity",
}

# Not every OSError: a failing disk is no fault of the URL.
_REQUEST_ERRORS = (
    TimeoutError,
    ConnectionError,
    ValueError,
    ssl.SSLError,
    aiohttp.ClientError,
    HttpProcessingError,
)
_HEADER_BYTES = 64 << 10
_SNIFFED_BYTES = 256

T = TypeVar("T")


class _Shortage(Exception):
    def __init__(self, cause: OSError) -> None:
        self.cause = cause


class _Host:
    def __init__(self, connections: int) -> None:
        self.slots = asyncio.Semaphore(connections)
        self.paused_until = 0.0


class Client:
    """Make it, use it and close it on one event loop."""

    def __init__(self, options: Download) -> None:
        self._options = options
        self._proxies = Proxies()
        connections = connections_allowed(options.connections)
        self._slots = asyncio.Semaphore(connections)
        self._hosts: weakref.WeakValueDictionary[str, _Host] = weakref.WeakValueDictionary()
        # The hosts that are over their rate limit for too long to wait, and until when.
        self._left_alone: dict[str, float] = {}
        self._robots = Robots(self._fetch_robots)
        self._resolver = ThreadedResolver() if options.allow_private else PublicResolver()
        # certifi's authorities beside the system's, which Python on a Mac often lacks.
        trust = httpx.create_ssl_context()
        trust.load_default_certs()
        # The user chose the proxy, so it may be at a private address.
        self._connectors = [
            Connector(each, trust, connections) for each in (self._resolver, ThreadedResolver())
        ]
        self._direct, self._proxied = map(_session, self._connectors)

    async def close(self) -> None:
        await self._direct.close()
        await self._proxied.close()

    async def fetch(self, text: str, use: Callable[[Body], Awaitable[T]]) -> T:
        """Download and `use` the body, or raise Failure.

        The connection's slot is held until `use` ends, so bodies can't pile up ahead of the decoders.
        """
        return await self._retry(parse_url(text), use, is_robots=False)

    async def _fetch_robots(self, url: URL) -> bytes:
        async def read(body: Body) -> bytes:
            return body.read()

        return await self._retry(url, read, is_robots=True)

    async def _retry(self, url: URL, use: Callable[[Body], Awaitable[T]], *, is_robots: bool) -> T:
        # Holding each host that was met keeps its pause alive through the waits.
        met: list[_Host] = []
        for attempt in range(self._options.retries):
            try:
                return await self._outlast_shortage(url, use, met, is_robots)
            except Transient as failure:
                if failure.wait > LONGEST_WAIT:
                    raise
                backoff = min(LONGEST_WAIT, FIRST_BACKOFF * 2**attempt) * random.uniform(0.5, 1)
                pause = max(backoff, failure.wait)
            await asyncio.sleep(pause)
        return await self._outlast_shortage(url, use, met, is_robots)

    async def _outlast_shortage(
        self, url: URL, use: Callable[[Body], Awaitable[T]], met: list[_Host], is_robots: bool
    ) -> T:
        """One try. A shortage of files, ports, memory or disk doesn't count as one."""
        waited = 0.0
        while True:
            try:
                return await self._follow(url, use, met, is_robots)
            except _Shortage as shortage:
                if waited >= SHORTAGE_SECONDS:
                    raise shortage_error(shortage.cause) from None
            for connector in self._connectors:
                connector.close_idle()
            pause = (FIRST_BACKOFF + waited / 4) * random.uniform(0.5, 1)
            await asyncio.sleep(pause)
            waited += pause

    async def _follow(
        self, url: URL, use: Callable[[Body], Awaitable[T]], met: list[_Host], is_robots: bool
    ) -> T:
        """One try. Each redirect passes the same checks as the first URL, and spends the same deadline."""
        seconds_left = self._options.timeout
        for _ in range(MOST_REDIRECTS + 1):
            name = url.raw_host or ""
            is_literal = not self._options.allow_private and check_literal(name)
            proxy = self._proxies.for_url(url)
            if self._options.obey_robots and not is_robots:
                await self._robots.check(url)
            host = self._hosts.get(name) or self._hosts.setdefault(name, _Host(self._options.per_host))
            met.append(host)
            async with host.slots:
                while (pause := host.paused_until - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                if self._left_alone.get(name, 0) > time.monotonic():
                    raise Failure(
                        "was not requested: its host answered HTTP 429 with a long wait", again=True
                    )
                async with self._slots:
                    with contextlib.closing(Body()) as body:
                        started = time.monotonic()
                        try:
                            async with asyncio.timeout(seconds_left):
                                if proxy and not self._options.allow_private and not is_literal:
                                    await self._check_name(name)
                                location = await self._get(url, proxy, host, body, is_robots)
                        except (OSError, *_REQUEST_ERRORS) as error:
                            body.forget()
                            if cause := _shortage_behind(error, name):
                                raise _Shortage(cause) from None
                            if not isinstance(error, _REQUEST_ERRORS):
                                raise
                            raise request_failure(error, self._options.timeout) from None
                        if location is None:
                            return await use(body)
            seconds_left -= time.monotonic() - started
            url = parse_url(location, url)
        raise Failure(f"redirects more than {MOST_REDIRECTS} times")

    async def _check_name(self, name: str) -> None:
        # The proxy does the real look-up. A name that this machine can't resolve is left to it.
        with contextlib.suppress(OSError):
            await self._resolver.resolve(name)

    async def _get(self, url: URL, proxy: URL | None, host: _Host, body: Body, is_robots: bool) -> str | None:
        """One request. It fills `body`, or returns the location that it redirects to."""
        session = self._proxied if proxy else self._direct
        async with session.get(url, proxy=proxy, allow_redirects=False) as response:
            if response.status in _REDIRECTS and (location := response.headers.get("Location")):
                return location
            if is_robots and 200 <= response.status < 300:
                await body.fill(response, ROBOTS_BYTES)
                return None
            if not has_complete_file(response):
                failure = status_failure(response)
                if isinstance(failure, Transient) and response.status != 202:  # That speaks of one file only.
                    if failure.wait <= LONGEST_WAIT:
                        host.paused_until = max(host.paused_until, time.monotonic() + failure.wait)
                    elif response.status == 429:
                        self._left_alone[url.raw_host or ""] = time.monotonic() + failure.wait
                raise failure
            if self._options.obey_robots:
                try:
                    check_tags(response.headers.getall("X-Robots-Tag", ()))
                except Failure:
                    # The tag of a maintenance or parking page says nothing of the image.
                    if not (start := await response.content.read(_SNIFFED_BYTES)).lstrip().startswith(b"<"):
                        raise
                    body.add(start)
            cap = self._options.max_bytes
            if (response.content_length or 0) > cap or not await body.fill(response, cap):
                body.forget()
                raise Failure(f"is over download.max_bytes, the limit of {cap:,} bytes", option="max_bytes")
        return None


def _shortage_behind(error: Exception, host: str) -> OSError | None:
    """The shortage on this machine that made a request fail, if one did."""
    # EADDRNOTAVAIL is also how a machine without IPv6 refuses such an address.
    if (
        isinstance(error, OSError)
        and is_shortage(error)
        and (":" not in host or error.errno != errno.EADDRNOTAVAIL)
    ):
        return error
    if isinstance(error, aiohttp.ClientConnectorError):
        # A resolver that can open no file says that the name is unknown.
        try:
            socket.socket().close()
        except OSError as cause:
            return cause if is_shortage(cause) else None
    return None


def _session(connector: Connector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        headers=_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        max_field_size=_HEADER_BYTES,
    )
