"""What RFC 9110, 9112 and 9309 let a server do."""

import email.utils
import gzip
import time

import pytest

from shardmill.ingest.robots import ROBOTS_BYTES
from support.pictures import encoded, picture
from support.web import Raw, Reply, redirect

PHOTO = encoded(picture(1))
BROKE = "the connection broke before the whole answer came"


def answer(*headers, body=PHOTO, status="200 OK"):
    return "\r\n".join([f"HTTP/1.1 {status}", *headers, "", ""]).encode() + body


def sized(*headers, body=PHOTO):
    return answer(f"Content-Length: {len(body)}", *headers, body=body)


def reasons(table):
    return table["reason"].to_pylist()


def check(get, cases, **options):
    """`cases` maps a path to its answer and the reason that it must get."""
    table = get({path: reply for path, (reply, _) in cases.items()}, list(cases), **options)
    assert dict(zip(cases, reasons(table), strict=True)) == {path: why for path, (_, why) in cases.items()}


def test_only_a_status_that_carries_the_whole_file_gives_an_image(get, site):
    def part(length):
        return Reply(PHOTO[:length], 206, {"Content-Range": f"bytes 0-{length - 1}/{len(PHOTO)}"})

    hints = answer(body=b"", status="100 Continue") + answer("Link: </a>", body=b"", status="103 Early Hints")
    check(
        get,
        {
            "/hints": (Raw(hints + sized()), None),
            "/upgrade": (Raw(answer(body=b"", status="101 Switch")), "HTTP 101 Switching Protocols"),
            "/soon": ([Reply(b"<p>Working on it", 202), PHOTO], None),
            "/rewritten": (Reply(PHOTO, 203), None),
            "/nothing": (Reply(status=204), "HTTP 204 No Content"),
            "/all": (part(len(PHOTO)), None),
            "/some": (part(500), "HTTP 206 Partial Content"),
            "/same": (Reply(status=304), "HTTP 304 Not Modified"),
            "/misdirected": ([Reply(status=421), PHOTO], None),
            "/unknown": (Reply(status=499), "HTTP 499"),
        },
    )
    get()
    assert set(site.asked()) == {"/some"}


def test_odd_locations(get, site):
    site.pages = {"/p": PHOTO, "/query?b=1": PHOTO, "/%C3%A9%20a": PHOTO, "/%E9": PHOTO}
    moved = b"HTTP/1.1 301 Moved\r\nContent-Length: 0\r\nConnection: close\r\nLocation: %b\r\n\r\n"
    check(
        get,
        {
            "/none": (Reply(status=302), "HTTP 302 Found"),
            "/blank": (redirect(""), "HTTP 302 Found"),
            "/host": (redirect(site.url("/p#top").removeprefix("http:")), None),
            "/query": (redirect("?b=1"), None),
            "/above/root": (redirect("../../../p"), None),
            "/utf8": (Raw(moved % "/é a".encode()), None),
            "/latin": (Raw(moved % b"/\xe9"), None),
            "/inline": (redirect("data:image/png,a"), "redirects to something that is not a web address"),
        },
    )


def test_framing_and_encodings(get):
    zipped = gzip.compress(PHOTO)
    chunk = b"%x;note=1\r\n%b\r\n" % (len(PHOTO), PHOTO)
    unpacked = "the answer's Content-Encoding can't be unpacked"
    check(
        get,
        {
            "/zipped": (Raw(sized("Content-Encoding: gzip", body=zipped)), None),
            "/zipped-cut": (Raw(sized("Content-Encoding: gzip", body=zipped)[:-20]), BROKE),
            "/not-zipped": (Raw(sized("Content-Encoding: gzip")), unpacked),
            "/not-brotli": (Raw(sized("Content-Encoding: br")), unpacked),
            "/charset": (Raw(sized("Content-Encoding: UTF-8")), None),
            "/chunks": (Raw(answer("Transfer-Encoding: chunked", body=chunk + b"0\r\nA: b\r\n\r\n")), None),
            "/chunks-cut": (Raw(answer("Transfer-Encoding: chunked", body=chunk)), BROKE),
            "/to-the-end": (Raw(answer()), None),
            "/large": (PHOTO + bytes(3 << 20), None),
            "/head-cut": (Raw(sized()[:25]), BROKE),
            "/silence": (Raw(b""), BROKE),
            "/cookies": (Raw(sized(*(f"Set-Cookie: c{n}={'x' * 500}" for n in range(100)))), None),
            "/huge-header": (Raw(sized("A: " + "x" * 100_000)), "the answer is not valid HTTP"),
        },
        retries=0,
    )


def test_a_body_that_may_have_been_cut_is_asked_for_again(get, site):
    pages = {"/open-ended": [Raw(answer(body=PHOTO[:700])), PHOTO], "/sized": [PHOTO[:700], PHOTO]}
    assert all("truncated" in reason for reason in reasons(get(pages)))
    assert reasons(get())[0] is None and site.asked() == ["/open-ended"]


def test_a_kept_connection_that_the_server_dropped_costs_no_try(get, site):
    table = get({"/a": PHOTO, "/b": [Raw(b""), PHOTO]}, retries=0, per_host=1)
    assert reasons(table) == [None, None]
    first, dropped, second = site.requests[1:]
    assert first.client_port == dropped.client_port != second.client_port


def test_a_retry_date_is_read_by_the_servers_clock(get, site):
    now, due = (email.utils.formatdate(time.time() + 86400 + lead, usegmt=True) for lead in (0, 0.001))
    busy = Raw(
        answer(f"Date: {now}", f"Retry-After: {due}", "Connection: close", body=b"", status="503 Busy")
    )
    assert reasons(get({"/a": [busy, PHOTO]})) == [None]


def test_a_retry_after_that_is_no_wait_is_passed_over(get):
    waits = ["-5", "nan", "inf", "1e9", "", "Sun Nov  6 08:49:37 1994", "Sun, 06 Nov 99999 08:49:37 GMT"]
    pages = {
        f"/{n}": [Reply(status=503, headers={"Retry-After": wait}), PHOTO] for n, wait in enumerate(waits)
    }
    assert reasons(get(pages)) == [None] * len(waits)


@pytest.mark.parametrize(("status", "asked"), [(429, ["/a"]), (503, ["/a", "/b"])])
def test_a_long_rate_limit_leaves_the_whole_host_to_a_later_run(get, site, status, asked):
    get({"/a": [Reply(status=status, headers={"Retry-After": "9" * 400}), PHOTO], "/b": PHOTO}, per_host=1)
    assert site.asked() == asked
    assert reasons(get()) == [None, None]


def test_robots_txt_is_cut_at_a_line(get):
    start, end = b"User-agent: *\nDisallow: /no\n#", b"\nDisallow: /"
    rules = start + b"-" * (ROBOTS_BYTES - len(start + end)) + end + b"private\n"
    found = reasons(get({"/robots.txt": rules, "/yes": PHOTO, "/no": PHOTO}))
    assert found[0] is None and "disallows" in found[1]


@pytest.mark.parametrize(
    ("robots", "allowed"),
    [
        (Reply(status=204), True),
        (Reply(status=401), True),
        (redirect("/robots.txt"), True),
        (redirect("/rules"), False),
        (Reply(status=429), False),
        (Raw(b"rubbish\r\n\r\n"), False),
    ],
)
def test_the_status_of_robots_txt(get, robots, allowed):
    pages = {"/robots.txt": robots, "/rules": b"User-agent: ShardMill\rDisallow: /a", "/a": PHOTO}
    assert (reasons(get(pages, ["/a"], retries=0)) == [None]) == allowed
