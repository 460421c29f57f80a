"""Published versions, as their readers see them."""

import os
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardmill.errors import DamagedError, InputError
from shardmill.store import files
from shardmill.store.local_copies import read_checked
from shardmill.store.tables import from_parquet

FORMAT_VERSION = 1
LATEST = "latest"
MANIFEST = "dataset.json"
SAMPLES = "samples.parquet"
OBJECTS = "objects.parquet"
NEIGHBORS = "neighbors.h5"
TEXT_SEARCH = "text_search.h5"
REPORT = "report.html"

# The `sha256` and `bytes` of files, by their paths in a version's folder.
Entries = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Version:
    """A version's folder and its manifest, which docs/store.md describes."""

    uri: str
    manifest: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.manifest["name"])

    @property
    def version(self) -> str:
        return str(self.manifest["version"])

    @property
    def classes(self) -> list[str]:
        return list(self.manifest["classes"])

    @property
    def outputs(self) -> dict[str, dict[str, Any]]:
        """Each output's options by its format, in the recipe's order."""
        return dict(self.manifest["outputs"])

    @property
    def files(self) -> dict[str, dict[str, Any]]:
        """The `sha256` and `bytes` of each file, by its path in the version's folder."""
        return dict(self.manifest["files"])

    def file_uri(self, path: str) -> str:
        return files.join(self.uri, path)

    def table(self, path: str = SAMPLES, columns: list[str] | None = None) -> pa.Table:
        """One of the version's Parquet files, checked against the manifest."""
        uri = self.file_uri(path)
        try:
            data = read_checked(uri, self.manifest["files"].get(path, {}).get("sha256", ""))
        except FileNotFoundError as error:
            raise DamagedError(uri, "is missing; run the recipe again to rebuild it.") from error
        if data is None:
            raise DamagedError(uri, "is corrupt; delete it and run the recipe again to rebuild it.")
        try:
            return from_parquet(data, columns)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise DamagedError(
                uri, "is not a valid table; delete its version and run the recipe again."
            ) from error


def open_version(uri: str | os.PathLike[str]) -> Version:
    """Open a version's folder, or a dataset's folder for its latest version."""
    folder = files.absolute(uri)
    refusals: list[PermissionError] = []

    def read(name: str) -> bytes | None:
        try:
            return files.read_bytes(files.join(folder, name))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except PermissionError as error:
            # To a reader who may not list the bucket, S3 says this of a missing object too.
            refusals.append(error)
            return None

    data = read(MANIFEST)
    if data is None and folder.endswith((f"/{LATEST}", f"/{MANIFEST}")):
        folder = folder.rsplit("/", 1)[0]
        data = read(MANIFEST)
    if data is None and (latest := read(LATEST)) is not None:
        folder = files.join(folder, latest.decode(errors="replace").strip())
        data = read(MANIFEST)
    if data is None and refusals:
        raise InputError(
            files.redact(f"{folder} can't be read ({refusals[-1]}); check the path and your credentials.")
        ) from refusals[-1]
    if data is None:
        raise InputError(
            f"{files.redact(folder)} is not a shardmill dataset (it has no {MANIFEST} and no {LATEST}); "
            "name <store>/datasets/<name>, or one of its versions."
        )
    return Version(folder, parse_manifest(data, files.join(folder, MANIFEST)))


def parse_manifest(data: bytes, uri: str) -> dict[str, Any]:
    # Only now, so that code that reads no dataset needs no pydantic.
    from shardmill.store import schemas

    manifest: dict[str, Any] | None = schemas.parse(data, schemas.MANIFEST)
    numbered = manifest or schemas.parse(data, schemas.FORMAT)
    if numbered and numbered["format_version"] > FORMAT_VERSION:
        raise newer_format(uri, numbered["format_version"], FORMAT_VERSION)
    if manifest is None:
        raise DamagedError(uri, "is not a valid manifest; run the recipe again to rebuild it.")
    return manifest


def newer_format(what: str, theirs: int, ours: int) -> InputError:
    return InputError(
        f"{what} has format version {theirs}, and this shardmill reads up to {ours}; upgrade shardmill."
    )
