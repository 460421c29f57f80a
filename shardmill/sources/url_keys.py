"""What names an image, a table or an archive at a URL, however often the URL is signed again."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.sources.files.entries import each, stamp_of
from shardmill.sources.tables.values import rewrite
from shardmill.store import urls

# Samples' ids rest on these patterns, so they stay as they are while `files.redact` learns more.
_USER_INFO = r"://[^/?#\s]*@"
_MASKED = (
    r"([?&](?:[^=?&#\s]*(?:signature|token|secret|credential|password|(?:api|secret|access)[_-]?key|accesskeyid)"
    r"|sig|auth|jwt|hmac|key))=[^&#\s]*"
)
_is_signing_part = re.compile(
    r"(?i)(x-(amz|goog)-[\w-]+|signature|expires|policy|key-pair-id|(awsaccesskey|googleaccess)id|sig|s[etvpr]|spr|sk\w+)="
).match
_is_constant_part = re.compile(r"(?i)x-id=|response-content-|.*=\*\*\*$|[^=]*$").match


def image_keys(given: pa.Array) -> pa.Array:
    """Each URL's key, which its id hashes. It may hold a secret of a kind that `_MASKED` lacks."""
    keys = rewrite(given, f"(?is){_USER_INFO}|://.*{_MASKED}", _masked)
    unsure = pc.match_substring(keys, "?").fill_null(False)
    # A list has few sets of parameter names, and most sets need nothing more.
    names = pc.replace_substring_regex(given.filter(unsure), r"^[^?]*\?|=[^&]*", "")
    unsettled = pa.array(filter(_may_lose_parts, names.unique().to_pylist()), pa.string())
    unsure = pc.replace_with_mask(unsure, unsure, pc.is_in(names, unsettled))
    queried = given.filter(unsure)
    identities = urls.identities(queried)
    signed = pc.not_equal(identities, queried)
    chosen = pc.replace_with_mask(unsure, unsure, signed)
    shorter = map(_without_dropped_parts, each(keys.filter(chosen)), each(identities.filter(signed)))
    return pc.replace_with_mask(keys, chosen, pa.array(shorter, keys.type))


def file_key(url: str) -> str:
    """What the stored copy of a table or an archive is found by. Store only its hash."""
    # `identity` takes a token for a signature only beside an image's name.
    return _without_dropped_parts(_masked(url), urls.identity(f"file.jpg?{url.partition('?')[2]}"))


def _may_lose_parts(names: str) -> bool:
    url = "file.jpg?" + "&".join(f"{name}=1" for name in names.split("&"))
    return file_key(url) != _masked(url)


def _masked(url: str) -> str:
    masked = re.sub(_MASKED, r"\1=***", re.sub(_USER_INFO, "://", url), flags=re.IGNORECASE)
    start, _, query = masked.partition("?")
    parts = query.split("&")
    if re.search(r"(?i)(^|&)([\w-]*signature|sig)=", query):
        parts = [part for part in parts if not _is_signing_part(part)]
    # `key` is a password to some servers, and the name of the file to others.
    if named := re.findall(r"(?i)[?&]key=([^&#]*)", url):
        parts.append(stamp_of("&".join(named)))
    return _joined(start, parts)


def _without_dropped_parts(key: str, identity: str) -> str:
    """A part that is the same in every signing stays, so that no id changes without need."""
    start, _, query = key.partition("?")
    kept = {part.partition("=")[0] for part in identity.partition("?")[2].split("&")}
    return _joined(
        start,
        [part for part in query.split("&") if part.partition("=")[0] in kept or _is_constant_part(part)],
    )


def _joined(start: str, parts: list[str]) -> str:
    return f"{start}?{query}" if (query := "&".join(parts)) else start
