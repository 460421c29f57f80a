"""What S3 does that fsspec's interface hides."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

CONNECTIONS = 32
_CONFLICT_TRIES = 6
# The read timeout bounds a silence, not a whole reply.
_SINGLE_ATTEMPT = {"connect_timeout": 5, "read_timeout": 10, "retries": {"total_max_attempts": 1}}
_UNSIGNED_HINT = (
    "No AWS credentials were found, so only public objects can be read; "
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
)

_single_attempt = ContextVar("single_attempt", default=False)
_has_credentials: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()  # by botocore session
# A forked child must never collect its parent's clients: closing them there disturbs the parent's sockets.
_clients: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_inherited: list[Any] = []
os.register_at_fork(before=lambda: _inherited.extend(_clients.values()), after_in_parent=_inherited.clear)


def is_s3(uri: str) -> bool:
    return uri[:6].lower().startswith(("s3://", "s3a://"))


def connect(protocol: str, **options: Any) -> Any:
    """This process's client. Without credentials it signs nothing, which is how public buckets are read."""
    import fsspec
    from botocore.exceptions import BotoCoreError
    from fsspec.asyn import sync

    ours = {"max_pool_connections": CONNECTIONS} | (_SINGLE_ATTEMPT if _single_attempt.get() else {})
    options["config_kwargs"] = ours | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    fs = fsspec.filesystem(protocol, **options)
    _clients[id(fs)] = fs
    try:
        if fs.s3 and fs.session not in _has_credentials:
            given = fs.anon or fs.key or fs.client_kwargs.get("aws_access_key_id")
            _has_credentials[fs.session] = bool(given or sync(fs.loop, fs.session.get_credentials))
    except BotoCoreError as error:
        raise ValueError(error) from error
    if not _has_credentials[fs.session]:
        fs = fsspec.filesystem(protocol, anon=True, **options)
        _clients[id(fs)] = fs
        fs.s3.meta.events.register("after-call.s3", _explain_refusal, unique_id=__name__)
    if _single_attempt.get():
        fs.retries = 1
    else:
        fs.s3.meta.events.register("after-call-error.s3", _give_up_on_a_stall, unique_id=f"{__name__}.stall")
    return fs


def _give_up_on_a_stall(exception: Exception, **_: Any) -> None:
    """botocore has retried by now. s3fs would start it again 25 times, but not for this error."""
    from botocore.exceptions import ReadTimeoutError

    if isinstance(exception, ReadTimeoutError):
        raise ConnectionError(f"The S3 server has stopped answering ({exception}); check it.") from exception


def _explain_refusal(http_response: Any, parsed: dict[str, Any], **_: Any) -> None:
    if http_response.status_code == 403:
        error = parsed.setdefault("Error", {})
        error["Message"] = f"{(error.get('Message') or 'Forbidden').rstrip('.')}. {_UNSIGNED_HINT}"


@contextlib.contextmanager
def single_attempt() -> Iterator[None]:
    """For a caller that retries by itself. Otherwise botocore and s3fs retry too."""
    token = _single_attempt.set(True)
    try:
        yield
    finally:
        _single_attempt.reset(token)


def is_transient(error: BaseException) -> bool:
    """Whether a failed request, or the error that it caused, may succeed later as it is."""
    import aiohttp
    from botocore import exceptions, parsers

    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = error.response.get("Error", {}).get("Code")
        return _is_transient_status(status) or code == "RequestTimeout"
    if isinstance(error, aiohttp.ClientResponseError):
        return _is_transient_status(error.status)
    broken = (
        *(ConnectionError, TimeoutError, aiohttp.ClientConnectionError, aiohttp.ClientPayloadError),
        *(exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError),
        parsers.ResponseParserError,
    )
    return isinstance(error, broken) or (error.__cause__ is not None and is_transient(error.__cause__))


def _is_transient_status(status: int) -> bool:
    return (status >= 500 and status != 501) or status in (408, 429)


def error_code(error: BaseException) -> str | None:
    """S3's own name for what s3fs raised as an OSError."""
    response = getattr(error.__cause__, "response", None) or {}
    code: str | None = response.get("Error", {}).get("Code")
    return code


def list_objects(fs: Any, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object's key below a folder, and its record, a page at a time.

    s3fs's `find` holds the whole listing, and takes time in the square of the number of sub-folders.
    """
    bucket, key, _ = fs.split_path(folder)
    prefix, position = f"{key}/" if key else "", dict[str, str]()
    while True:
        page = fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **fs.req_kw, **position)
        for record in page.get("Contents", ()):  # a page may be empty, and not the last
            yield record["Key"][len(prefix) :], record
        if not page.get("IsTruncated"):
            return
        position = {"ContinuationToken": page["NextContinuationToken"]}


def put_conditionally(put: Callable[[], object]) -> None:
    """S3 answers 409 while another write to the key is under way. Neither write need have won."""
    import stamina

    def conflicts(error: BaseException) -> bool:
        return error_code(error) in ("ConditionalRequestConflict", "OperationAborted")

    for attempt in stamina.retry_context(on=conflicts, attempts=_CONFLICT_TRIES, timeout=None):
        with attempt:
            put()
