"""A pool of connections with a limit on the idle ones, which aiohttp lacks."""

import asyncio
import functools
import ssl
from typing import Any

import aiohttp
from aiohttp.connector import Connection
from aiohttp.resolver import ThreadedResolver

_IDLE_SECONDS = 2


class Connector(aiohttp.TCPConnector):
    """Beyond `most_idle`, the connection that has been idle longest is closed."""

    def __init__(self, resolver: ThreadedResolver, trust: ssl.SSLContext, most_idle: int) -> None:
        super().__init__(limit=0, resolver=resolver, ssl=trust, keepalive_timeout=_IDLE_SECONDS)
        self._most_idle = most_idle
        self._idle: dict[asyncio.Transport, None] = {}  # oldest first

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
        if transport := connection.transport:
            self._idle.pop(transport, None)
            connection.add_callback(functools.partial(self._on_release, transport))
        return connection

    def close_idle(self, keep: int = 0) -> None:
        while len(self._idle) > keep:
            del self._idle[oldest := next(iter(self._idle))]
            # Not `close`, which over TLS keeps the socket until the server agrees.
            if not oldest.is_closing():
                oldest.abort()

    def _on_release(self, transport: asyncio.Transport) -> None:
        self._idle[transport] = None
        self.close_idle(keep=self._most_idle)
