"""What S3 does that fsspec's interface hides."""

from collections.abc import Callable, Iterator
from typing import Any

_CONFLICT_TRIES = 6


def is_s3(uri: str) -> bool:
    return uri[:6].lower().startswith(("s3://", "s3a://"))


def error_code(error: BaseException) -> str | None:
    """S3's own name for what s3fs raised as an OSError."""
    code: str | None = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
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
