"""Links to reports on the server of `shardmill serve`. Each opens one version's report, and nothing else."""

import hmac
import os
from urllib.parse import urlencode

# `serve` sets these for its runs.
URL_VARIABLE = "SHARDMILL_REPORTS_URL"
KEY_VARIABLE = "SHARDMILL_REPORTS_KEY"


def report_link(version_uri: str) -> str | None:
    """None unless `serve` started this run on its own server."""
    if not (url := os.environ.get(URL_VARIABLE)):
        return None
    return f"{url}?{urlencode({'version': version_uri, 'ticket': ticket_for(version_uri)})}"


def ticket_for(version_uri: str) -> str:
    return hmac.new(os.environ[KEY_VARIABLE].encode(), version_uri.encode(), "sha256").hexdigest()
