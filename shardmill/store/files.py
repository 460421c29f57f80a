"""Files by URI: a local path, or anything that fsspec opens."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from shardmill.errors import InputError
from shardmill.store import s3

if TYPE_CHECKING:
    import fsspec

_SCHEME = re.compile(r"^[a-zA-Z][a-zA-Z0-9+.-]+://")
_USER_INFO = r"://[^/?#\s]*@"
_SECRET_PARAMETER = (
    r"([?&](?:[^=?&#\s]*(?:signature|token|secret|credential|password|(?:api|secret|access)[_-]?key|accesskeyid)"
    r"|sig|sign|temp_url_sig|auth|auth_key|authorization|jwt|hmac|key|hdnts|hdnea|hdntl|__gda__))=[^&#\s]*"
)
# Matches a text with a URL that `redact` would change.
HAS_SECRET = f"(?is){_USER_INFO}|://.*{_SECRET_PARAMETER}"
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]


def is_local(uri: str) -> bool:
    return uri.startswith(("/", "file://")) or not _SCHEME.match(uri)


def is_web(uri: str) -> bool:
    return uri[:8].lower().startswith(("http://", "https://"))


def local_path(uri: str) -> str:
    """The path of a local URI. Only `file://` is percent-decoded, so it can spell any file name."""
    return unquote(uri[7:], errors="surrogateescape") if uri.startswith("file://") else uri


def absolute(uri: str | os.PathLike[str], base: str | None = None) -> str:
    """A URI that means the same from any folder. A relative path starts at `base`."""
    uri = os.fspath(uri)
    if not is_local(uri):
        return uri if is_web(uri) else uri.rstrip("/")
    path = os.path.expanduser(local_path(uri))
    if base is not None and not os.path.isabs(path):
        path = join(base, path)
    return os.path.abspath(path) if is_local(path) else path


def join(uri: str, *names: str) -> str:
    return "/".join([uri.rstrip("/"), *names])


def redact(text: str) -> str:
    """The text without the passwords and signatures of any URLs in it."""
    return re.sub(_SECRET_PARAMETER, r"\1=***", re.sub(_USER_INFO, "://", text), flags=re.IGNORECASE)


def redact_within(value: Any) -> Any:
    """Like `redact`, for each URL at any depth of a plain value."""
    if isinstance(value, dict):
        return {key: redact_within(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(redact_within, value))
    return redact(value) if isinstance(value, str) and "://" in value else value


def filesystem(uri: str) -> "tuple[fsspec.AbstractFileSystem, str]":
    """The file system and path of a URI. Call it where it is used: the result does not survive a fork."""
    import fsspec

    if is_local(uri):
        return fsspec.filesystem("file"), os.path.abspath(local_path(uri))
    protocol = uri.split("://", 1)[0].lower()
    # A cached listing would hide what other writers add.
    options: dict[str, Any] = {"use_listings_cache": False}
    if is_web(uri):
        options["client_kwargs"] = {"trust_env": True}
    try:
        fs = (s3.connect if s3.is_s3(uri) else fsspec.filesystem)(protocol, **options)
    except (ImportError, ValueError) as error:
        raise InputError(f"{redact(uri)} can't be opened: {error}") from error
    return fs, fs._strip_protocol(uri)


def exists(uri: str) -> bool:
    if is_local(uri):
        return os.path.exists(local_path(uri))
    fs, path = filesystem(uri)
    return bool(fs.exists(path))


def read_bytes(uri: str) -> bytes:
    """A whole file. Raises FileNotFoundError when it is not there."""
    return Path(local_path(uri)).read_bytes() if is_local(uri) else read_remote(uri, 0, None)


def read_remote(uri: str, start: int, end: int | None, timeout: float | None = None) -> bytes:
    """A range, or what there is of it, in one request."""
    fs, path = filesystem(uri)
    limit = {"timeout": timeout} if fs.async_impl and timeout else {}
    # Without a range, s3fs asks for the size first.
    whole = end is None and not start and not s3.is_s3(uri)
    try:
        return bytes(fs.cat_file(path) if whole else fs.cat_file(path, start=start, end=end, **limit))
    except OSError as error:
        # It starts past the end, as any range of an empty object does.
        if s3.error_code(error) != "InvalidRange":
            raise
        return b""


def to_text(data: bytes) -> str:
    """Text as people save it: UTF-8, UTF-16 or Windows-1252, with or without a byte order mark."""
    import chardet

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=max(len(data), 1))
    return data.decode(found["encoding"] or "utf-8", errors="replace")


def read_text(uri: str) -> str:
    """The text of a file that the user named."""
    try:
        return to_text(read_bytes(uri))
    except OSError as error:
        problem = "does not exist" if isinstance(error, FileNotFoundError) else f"can't be read ({error})"
        raise InputError(redact(f"{uri} {problem}; check the path.")) from error


@contextmanager
def local_copy(uri: str) -> Iterator[Path]:
    """The file itself when it is local, else a download that lasts as long as the block."""
    if is_local(uri):
        yield Path(os.path.abspath(local_path(uri)))
        return
    fs, path = filesystem(uri)
    with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
        copy = Path(folder, path.rsplit("/", 1)[-1])
        fs.get_file(path, str(copy))
        yield copy


@contextmanager
def writing(uri: str) -> Iterator[Path]:
    """A path to write, which becomes `uri` if the block succeeds. A bad local `uri` fails at once."""
    fs, target = filesystem(uri)
    parent = os.path.dirname(target) if is_local(uri) else None
    try:
        if parent:
            os.makedirs(parent, exist_ok=True)
            if os.path.isdir(target):
                raise IsADirectoryError("it is a folder")
        scratch = tempfile.TemporaryDirectory(prefix=".shardmill-", dir=parent)
    except OSError as error:
        raise _unwritable(uri, error) from error
    with scratch as folder:
        partial = Path(folder, "partial")
        yield partial
        try:
            if parent:
                os.replace(partial, target)
            else:
                fs.put_file(str(partial), target)
        except (FileNotFoundError, PermissionError) as error:
            raise _unwritable(uri, error) from error


def _unwritable(uri: str, error: OSError) -> InputError:
    return InputError(redact(f"{uri} can't be written ({error.strerror or error}); choose another path."))


def machine_cache() -> Path:
    """This machine's folder for things that can be fetched or built again."""
    import platformdirs

    return Path(os.environ.get("SHARDMILL_CACHE") or platformdirs.user_cache_dir("shardmill"))
