"""What a server's answer means: a body, a failure, or a wait."""

import contextlib
import email.utils
import http
import re
import tempfile
import time
from collections.abc import Mapping
from typing import IO

import aiohttp
from aiohttp.http_exceptions import ContentEncodingError

from shardmill.ingest.failures import Failure, Transient

# A longer body waits for its decoder on disk.
_BODY_IN_MEMORY = 2 << 20
_RANGE_FROM_START = re.compile(r"bytes 0-(\d{1,18})/(\d{1,18})", re.IGNORECASE)


class Body:
    """`may_be_cut`: only the connection's end marked its end, and a broken connection looks the same."""

    def __init__(self) -> None:
        self.may_be_cut = False
        self._chunks: list[bytes] = []
        self._file: IO[bytes] | None = None

    def forget(self) -> None:
        """For a failed request, whose traceback may keep this alive until the next collection."""
        self._chunks.clear()

    def add(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    async def fill(self, response: aiohttp.ClientResponse, cap: int) -> bool:
        """Whether the whole body fitted. It is counted as it unpacks, which stops a gzip bomb."""
        headers, size = response.headers, 0
        self.may_be_cut = "Content-Length" not in headers and "Transfer-Encoding" not in headers
        while size <= cap and (chunk := await response.content.readany()):
            self.add(chunk)
            size += len(chunk)
            if size > _BODY_IN_MEMORY:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.writelines(self._chunks)
                self._chunks.clear()
        return size <= cap

    def read(self) -> bytes:
        if self._file is None:
            return b"".join(self._chunks)
        self._file.seek(0)
        return self._file.read()

    def close(self) -> None:
        if self._file:
            self._file.close()


def has_complete_file(response: aiohttp.ClientResponse) -> bool:
    """No range is asked for, but some caches answer with one that covers the file."""
    if response.status == 206:
        found = _RANGE_FROM_START.fullmatch(response.headers.get("Content-Range", ""))
        return bool(found and int(found[1]) + 1 == int(found[2]))
    return 200 <= response.status < 300 and response.status not in (202, 204, 205)


def status_failure(response: aiohttp.ClientResponse) -> Failure:
    status = response.status
    reason = f"HTTP {status}"
    with contextlib.suppress(ValueError):
        reason += f" {http.HTTPStatus(status).phrase}"
    # 202 says that the file is still being made.
    if status in (202, 206, 408, 421, 425, 429) or status >= 500:
        return Transient(reason, _seconds_to_wait(response.headers))
    # A 407 is about this machine's proxy settings, not about the URL.
    return Failure(reason, again=status == 407)


def _seconds_to_wait(headers: Mapping[str, str]) -> float:
    """Retry-After is a number of seconds, or a date by the server's clock."""
    asked = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
        return float(asked)
    if (due := _timestamp(asked)) is None:
        return 0
    return max(0, due - (_timestamp(headers.get("Date", "")) or time.time()))


def _timestamp(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(text):
            return float(email.utils.mktime_tz(date))
    return None


def request_failure(error: Exception, timeout: float) -> Failure:
    match error:
        case TimeoutError():
            return Transient(f"timed out after {timeout:g} s (download.timeout)")
        case aiohttp.ClientHttpProxyError():
            return Failure(f"the proxy answered HTTP {error.status}", again=True)
        case aiohttp.ClientProxyConnectionError():
            return Transient("can't connect to the proxy")
        case aiohttp.ClientSSLError():
            return Failure("the TLS certificate or handshake failed", again=True)
        case aiohttp.ClientConnectorDNSError():
            return Failure("the host name does not resolve", again=True)
        case aiohttp.ClientConnectorError():
            return Transient("can't connect to the host")
        case ValueError():
            return Failure("is not a valid URL")
        case _ if _is_about_encoding(error):
            return Failure("the answer's Content-Encoding can't be unpacked", again=True)
        case aiohttp.ClientResponseError():
            return Failure("the answer is not valid HTTP", again=True)
    return Transient("the connection broke before the whole answer came")


def _is_about_encoding(error: BaseException | None) -> bool:
    return isinstance(error, ContentEncodingError) or bool(error and _is_about_encoding(error.__cause__))
