"""The address guard and proxies. Every URL here leads to the test's own server, guard or no guard."""

import ipaddress
import ssl
import subprocess

import pytest

from shardmill.errors import InputError
from shardmill.ingest import addresses
from support.ingesting import run_ingest
from support.pictures import encoded, picture
from support.web import Reply, redirect, serving

PHOTO = encoded(picture(0))
REFUSAL = "leads to a private, loopback or link-local address; set download.allow_private to allow it"


def reasons(urls, store, **options):
    return run_ingest(urls, store, **options)[0]["reason"].to_pylist()


@pytest.mark.parametrize("form", ["{}", "::ffff:{}", "64:ff9b::{}"])
def test_which_addresses_are_public(form):
    private = ["127.0.0.2", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.7.7", "100.64.0.1", "0.0.0.0"]
    for address in [*private, "224.0.0.1", "255.255.255.255"]:
        assert not addresses.is_public(ipaddress.ip_address(form.format(address)))
    assert addresses.is_public(ipaddress.ip_address(form.format("151.101.1.1")))


def test_which_ipv6_addresses_are_public():
    for address in ["::1", "::", "::7f00:1", "fe80::1%eth0", "fd00::1", "fec0::1", "ff02::1", "2002:a00:1::"]:
        assert not addresses.is_public(ipaddress.ip_address(address))
    assert addresses.is_public(ipaddress.ip_address("2a04:4e42::1"))


def test_loopback_is_refused_in_every_spelling_until_it_is_allowed(site, store):
    site.pages = {"/a": PHOTO}
    hosts = ["127.0.0.1", "images.test", "127.1", "2130706433", "0x7f000001", "0177.0.0.1", "127.0.0.1."]
    hosts += ["[::ffff:127.0.0.1]", "[::ffff:7f00:1]", "\uff11\uff12\uff17.0.0.1", "me@127.0.0.1"]
    urls = [site.url("/a", host) for host in hosts]
    assert reasons(urls, store) == [REFUSAL] * len(urls)
    assert site.requests == []
    assert run_ingest(urls, store)[1] == 0
    assert reasons(urls[:2], store, allow_private=True) == [None, None]
    assert reasons(urls[:2], store) == [REFUSAL] * 2


@pytest.mark.parametrize("target", ["127.0.0.1", "inside.test"])
@pytest.mark.parametrize("path", ["/a", "/robots.txt"])
def test_a_public_host_cannot_redirect_inside(site, store, monkeypatch, target, path):
    # The first look-up, which is of the public host, is the only one to pass.
    verdicts = iter([True])
    monkeypatch.setattr(addresses, "is_public", lambda address: next(verdicts, False))
    with serving({"/secret": PHOTO}) as inside:
        site.pages = {"/a": PHOTO, path: redirect(inside.url("/secret", target))}
        assert reasons([site.url("/a", "public.test")], store) == [REFUSAL if path == "/a" else None]
    assert site.asked() == ["/a"] and inside.requests == []


def test_a_proxy_carries_requests_but_not_those_to_private_addresses(site, store, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", site.url(host="me:word@127.0.0.1"))
    site.pages = {"http://shop.invalid/a": PHOTO, "http://shop.invalid/b": redirect(site.url("/secret"))}
    urls = [*site.pages, site.url("/secret", "inside.test")]
    assert reasons(urls, store) == [None, REFUSAL, REFUSAL]
    assert sorted(request.path for request in site.requests) == [*urls[:2], "http://shop.invalid/robots.txt"]
    assert site.requests[-1].headers["Proxy-Authorization"] == "Basic bWU6d29yZA=="


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy", "ALL_PROXY"])
def test_https_goes_through_a_tunnel(site, store, monkeypatch, variable):
    monkeypatch.setenv(variable, site.url())
    site.pages = {"shop.invalid:443": Reply(status=403)}
    assert reasons(["https://shop.invalid/a"], store, obey_robots=False) == ["the proxy answered HTTP 403"]


def test_no_proxy_goes_direct(site, store, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", site.url())
    monkeypatch.setenv("NO_PROXY", "other.test, .corp.test")
    site.pages = {"/a": PHOTO}
    assert reasons([site.url("/a", "img.corp.test")], store, allow_private=True) == [None]


def test_a_socks_proxy_is_refused_by_name(site, store, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{site.server_port}")
    with pytest.raises(InputError, match="socks5"):
        run_ingest(["https://shop.invalid/a"], store)


def test_a_tls_failure_is_named(site, store):
    url = site.url("/a", "a.test").replace("http:", "https:")
    assert reasons([url], store, allow_private=True, obey_robots=False, timeout=5, retries=0) == [
        "the TLS certificate or handshake failed"
    ]


def test_https_downloads_only_from_a_server_that_is_trusted(site, store, monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a.test -addext subjectAltName=DNS:a.test"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    monkeypatch.setattr(site, "get_request", lambda: _accept_tls(site, context))
    site.pages = {"/a": PHOTO}
    named, other = (site.url("/a", host).replace("http:", "https:") for host in ("a.test", "b.test"))
    options = {"allow_private": True, "obey_robots": False}
    refused = "the TLS certificate or handshake failed"
    assert reasons([named], store, **options) == [refused]
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert reasons([named, other], store, **options) == [None, refused]


def _accept_tls(site, context):
    connection, address = site.socket.accept()
    return context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False), address
