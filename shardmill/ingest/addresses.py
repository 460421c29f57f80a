"""Where a request goes: its URL as sent, its proxy, and the guard against private addresses."""

import ipaddress
import re
import socket
import urllib.request
from urllib.parse import quote, urlsplit

from aiohttp.abc import ResolveResult
from aiohttp.resolver import ThreadedResolver
from yarl import URL

from shardmill.errors import InputError
from shardmill.ingest.failures import Failure

_UNQUOTED = "%/:?@!$&'()*+,;=~[]"
_LONE_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
_CLEAN_URL = re.compile(r"https?://[a-z0-9.-]+(:\d+)?/[\w/.~?&=,+-]*", re.ASCII)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def parse_url(text: str, base: URL | None = None) -> URL:
    """The URL to request. Escapes stay as written, since rewriting them would break a signature."""
    try:
        if _CLEAN_URL.fullmatch(text) and (url := URL(text, encoded=True)).port:
            return url
        parts = urlsplit(text.strip())
        path, query = (
            quote(_LONE_PERCENT.sub("%25", part), _UNQUOTED, errors="surrogateescape")
            for part in (parts.path, parts.query)
        )
        authority = parts.netloc and URL(f"//{parts.netloc}").raw_authority
        url = URL.build(scheme=parts.scheme, authority=authority, path=path, query_string=query, encoded=True)
        url = base.join(url) if base else url
        if url.scheme in ("http", "https") and url.raw_host and url.port:
            return url
    except ValueError:
        pass
    raise Failure("redirects to something that is not a web address" if base else "is not a valid URL")


def is_public(address: Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[12:]) if address in _NAT64 else None
        if carried := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(carried)
        if address.is_site_local:
            return False
    return address.is_global and not address.is_multicast and not address.is_reserved


def check_literal(host: str) -> bool:
    """Refuse a private address in any spelling, such as 127.1 or 0x7f000001. False for a host name."""
    address: Address
    try:
        address = ipaddress.ip_address(host if ":" in host else socket.inet_aton(host.rstrip(".")))
    except (OSError, ValueError):
        # aiohttp connects to whatever looks like an address without asking the resolver.
        if ":" in host or host.replace(".", "").isdigit():
            raise Failure("is not a valid URL") from None
        return False
    if not is_public(address):
        raise _refusal()
    return True


def _refusal() -> Failure:
    reason = "leads to a private, loopback or link-local address; set download.allow_private to allow it"
    return Failure(reason, option="allow_private")


class PublicResolver(ThreadedResolver):
    """Gives only public addresses. The connection uses these very ones, so DNS can't change in between."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_UNSPEC
    ) -> list[ResolveResult]:
        answers = await super().resolve(host, port, family)
        if public := [answer for answer in answers if is_public(ipaddress.ip_address(answer["host"]))]:
            return public
        raise _refusal()


class Proxies:
    """HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY, in either letter case."""

    def __init__(self) -> None:
        self._variables = urllib.request.getproxies_environment()
        self._urls = {scheme: self._read(scheme) for scheme in ("http", "https")}

    def for_url(self, url: URL) -> URL | None:
        proxy = self._urls[url.scheme]
        if proxy is None or urllib.request.proxy_bypass_environment(  # type: ignore[attr-defined]
            f"{url.raw_host}:{url.port}", self._variables
        ):
            return None
        if proxy.scheme not in ("http", "https"):
            raise InputError(
                f"A {proxy.scheme} proxy can't be used; set {url.scheme.upper()}_PROXY to an HTTP one."
            )
        return proxy

    def _read(self, scheme: str) -> URL | None:
        name = scheme if scheme in self._variables else "all"
        if not (value := self._variables.get(name)):
            return None
        try:
            return URL(value if "://" in value else f"http://{value}")
        except ValueError:
            raise InputError(f"{name.upper()}_PROXY is not a URL; write it as http://host:port.") from None
