"""Archives and files that a recipe names by URL: fetched once, resumably, and kept in the store."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import stamina
from filelock import FileLock

from shardmill import __version__
from shardmill.errors import InputError, ShardmillError
from shardmill.recipe.stages import Download
from shardmill.sources.files.archives import holds_a_tar, is_archive
from shardmill.sources.files.entries import Entry
from shardmill.sources.files.forgotten import file_holds
from shardmill.sources.secrets import HEAD_BYTES, can_hold_urls, file_holds_a_secret
from shardmill.store import files
from shardmill.store.objects import Store, file_sha256
from shardmill.store.results import MARKER, Result, find_result, save_result

FILE = "file"
# In the summary of a result that has no file, since the file holds a forgotten image.
WITHHELD = "withheld"


class _Interrupted(Exception):
    """A transient failure."""


def fetch(
    url: str,
    store: Store,
    folder: str,
    options: Download,
    *,
    sha256: str | None = None,
    headers: Mapping[str, str] | None = None,
    private: Path,
    revalidate: bool,
    forgotten: frozenset[str],
) -> Result | Path:
    """The stored copy of a URL.

    With `revalidate`, the server is asked whether the file has changed, and a table that holds a password or
    a signature is put at `private` in place of the store. So is any file that holds a `forgotten` image, but
    the store then describes it, so that what was unpacked from it can be found without it.
    """
    stored = find_result(store, folder)
    if stored and not revalidate:
        return stored
    with _locked(folder) as partial:
        if not stored and (stored := find_result(store, folder)):
            return stored  # another run fetched it while this one waited
        download = _Download(url, partial, options, dict(headers or {}), pinned=sha256 is not None)
        if stored and stored.summary.get("checked") and (validator := stored.summary["validator"]):
            download.headers["If-None-Match" if validator.endswith('"') else "If-Modified-Since"] = validator
        if not download.run() and stored:
            return stored
        if sha256 and (actual := file_sha256(download.file)) != sha256.lower():
            download.remove()
            raise wrong_hash(files.redact(url), actual, sha256)
        result: Result | Path
        if revalidate and _is_a_table_with_secrets(download.file):
            result = _moved(download.file, private)
            if stored:
                store.delete(f"{folder}/{MARKER}", *map(stored.path, stored.hashes))
        else:
            summary: dict[str, object] = {"validator": download.validator, "checked": revalidate}
            entry = Entry(name_in(url), files.redact(url), str(download.file), None, download.size)
            if forgotten and file_holds(entry, forgotten):
                facts = {"sha256": file_sha256(download.file), "size": download.size}
                summary[WITHHELD] = facts | {"is_archive": is_archive(entry)}
                _moved(download.file, private)
            result = save_result(store, folder, {} if WITHHELD in summary else {FILE: download.file}, summary)
        download.remove()
    return result


def fetch_withheld(
    url: str, stored: Result, options: Download, headers: Mapping[str, str] | None, private: Path
) -> None:
    """Put the file that `stored` describes at `private` again."""
    with _locked(stored.folder) as partial:
        download = _Download(url, partial, options, dict(headers or {}), pinned=True)
        download.run()
        _moved(download.file, private)
        download.remove()
    if file_sha256(private) != stored.summary[WITHHELD]["sha256"]:
        stored.store.delete(f"{stored.folder}/{MARKER}")
        raise ShardmillError(f"{files.redact(url)} has changed since it was listed; run again.")


def name_in(url: str) -> str:
    return url.partition("?")[0].rsplit("/", 1)[-1]


@contextmanager
def _locked(folder: str) -> Iterator[Path]:
    """The folder on this machine in which a download grows."""
    partial = files.machine_cache() / "downloads" / folder.rsplit("/", 1)[-1]
    partial.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{partial}.lock"):
        yield partial


def _moved(file: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.move(file, target))


def _is_a_table_with_secrets(path: Path) -> bool:
    """An archive is kept, since its images are read where they lie."""
    with path.open("rb") as file:
        return can_hold_urls(file.read(HEAD_BYTES)) and not holds_a_tar(file) and file_holds_a_secret(file)


def wrong_hash(source: str, actual: str, wanted: str) -> InputError:
    return InputError(
        f"{source} has the SHA-256 {actual}, not {wanted.lower()}; check the file, or correct sha256."
    )


class _Download:
    def __init__(
        self, url: str, folder: Path, options: Download, headers: dict[str, str], *, pinned: bool
    ) -> None:
        self.url, self.options, self.pinned = url, options, pinned
        self.headers = {"User-Agent": f"shardmill/{__version__}", "Accept-Encoding": "identity"} | headers
        self.file, self._state = folder / FILE, folder / "validator.json"
        folder.mkdir(exist_ok=True)

    @property
    def size(self) -> int:
        return self.file.stat().st_size if self.file.exists() else 0

    @property
    def validator(self) -> str | None:
        try:
            return str(json.loads(self._state.read_bytes())) or None
        except (OSError, ValueError):
            return None

    def remove(self) -> None:
        self.file.unlink(missing_ok=True)
        self._state.unlink(missing_ok=True)
        with suppress(OSError):  # it holds something else
            self.file.parent.rmdir()

    def run(self) -> bool:
        """Complete the file. False if the server says that the stored copy is current."""
        while True:
            before = self.size
            try:
                tries = stamina.retry_context(
                    on=_Interrupted, attempts=self.options.retries + 1, timeout=None
                )
                for attempt in tries:
                    with attempt:
                        return self._request()
            except _Interrupted as error:
                # A long download may break many times: only tries that gain nothing count.
                if self.size <= before or not (self.validator or self.pinned):
                    raise ShardmillError(
                        files.redact(f"{self.url} could not be downloaded ({error}); run again to resume.")
                    ) from None

    def _request(self) -> bool:
        headers = dict(self.headers)
        if self.size and (self.validator or self.pinned):
            headers["Range"] = f"bytes={self.size}-"
            if self.validator:
                headers["If-Range"] = self.validator
        try:
            with httpx.stream(
                "GET", self.url, headers=headers, timeout=self.options.timeout, follow_redirects=True
            ) as response:
                return self._receive(response)
        except httpx.TransportError as error:
            raise _Interrupted(files.redact(str(error)) or type(error).__name__) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise InputError(
                files.redact(f"{self.url} can't be downloaded ({error}); check the URL.")
            ) from None

    def _receive(self, response: httpx.Response) -> bool:
        status = response.status_code
        if status == 304:
            return False
        resumed = response.headers.get("Content-Range", "").startswith(f"bytes {self.size}-")
        if status == 416 or (status == 206 and not resumed):
            self.file.unlink(missing_ok=True)
            raise _Interrupted("the server could not resume it")
        if status in (408, 429) or status >= 500:
            raise _Interrupted(f"HTTP {status}")
        if status not in (200, 206):
            raise InputError(f"{files.redact(self.url)} can't be downloaded (HTTP {status}); check the URL.")
        if status == 200:
            self.file.write_bytes(b"")
            etag = response.headers.get("ETag", "")
            strong = etag if etag.startswith('"') else response.headers.get("Last-Modified", "")
            self._state.write_text(json.dumps(strong))
        with self.file.open("ab") as file:
            for chunk in response.iter_raw():
                file.write(chunk)
        total = response.headers.get("Content-Range", "").rpartition("/")[2]
        if status == 206 and total.isdecimal() and self.size < int(total):
            raise _Interrupted("the server sent only a part")
        return True
