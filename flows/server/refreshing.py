"""Adds refresh.js to the pages of Prefect's UI."""

from importlib import resources

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# The page must come whole and uncompressed.
_DROPPED = (b"accept-encoding", b"if-none-match", b"if-modified-since", b"range")


def with_refresh_script(app: ASGIApp) -> ASGIApp:
    script = b"<script>%b</script>" % resources.files(__package__).joinpath("refresh.js").read_bytes()

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        is_ui = scope["type"] == "http" and scope["method"] == "GET" and scope["path"].startswith("/v2/")
        if not (is_ui and "text/html" in Headers(scope=scope).get("accept", "")):
            await app(scope, receive, send)
            return
        is_page = False

        async def send_with_script(message: Message) -> None:
            nonlocal is_page
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if is_page := headers.get("content-type", "").startswith("text/html"):
                    del headers["content-length"]
            elif is_page and not message.get("more_body"):
                message["body"] = message.get("body", b"") + script
            await send(message)

        asked = [header for header in scope["headers"] if header[0] not in _DROPPED]
        await app({**scope, "headers": asked}, receive, send_with_script)

    return call
