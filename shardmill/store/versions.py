"""Published versions, as their readers see them."""

import hashlib
import json
import os
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardmill.errors import DamagedError, InputError
from shardmill.store import files
from shardmill.store.tables import from_parquet

FORMAT_VERSION = 1
LATEST = "latest"
MANIFEST = "dataset.json"
SAMPLES = "samples.parquet"
OBJECTS = "objects.parquet"
NEIGHBORS = "neighbors.h5"
REPORT = "report.html"

_REQUIRED = {"name": str, "version": str, "classes": list, "counts": dict, "outputs": dict, "files": dict}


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
            data = files.read_bytes(uri)
        except FileNotFoundError as error:
            raise DamagedError(uri, "is missing; run the recipe again to rebuild it.") from error
        if hashlib.sha256(data).hexdigest() != self.manifest["files"].get(path, {}).get("sha256"):
            raise DamagedError(uri, "is corrupt; delete it and run the recipe again to rebuild it.")
        return from_parquet(data, columns)


def open_version(uri: str | os.PathLike[str]) -> Version:
    """Open a version's folder, or a dataset's folder for its latest version."""
    uri = files.absolute(uri)
    if uri.endswith((f"/{LATEST}", f"/{MANIFEST}")) and not files.exists(files.join(uri, MANIFEST)):
        uri = uri.rsplit("/", 1)[0]
    if (data := _read(uri, MANIFEST)) is None and (latest := _read(uri, LATEST)) is not None:
        uri = files.join(uri, latest.decode(errors="replace").strip())
        data = _read(uri, MANIFEST)
    if data is None:
        raise InputError(
            f"{files.redact(uri)} is not a shardmill dataset (it has no {MANIFEST} and no {LATEST}); "
            "name <store>/datasets/<name>, or one of its versions."
        )
    return Version(uri, parse_manifest(data, files.join(uri, MANIFEST)))


def _read(folder: str, name: str) -> bytes | None:
    try:
        return files.read_bytes(files.join(folder, name))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def parse_manifest(data: bytes, uri: str) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(data)
        newer = manifest["format_version"] > FORMAT_VERSION
        whole = newer or (
            all(isinstance(manifest[field], kind) for field, kind in _REQUIRED.items())
            and all(
                _stays_inside(path) and {"sha256", "bytes"} <= set(entry)
                for path, entry in manifest["files"].items()
            )
        )
    except (ValueError, KeyError, TypeError, RecursionError):
        whole = False
    if not whole:
        raise DamagedError(uri, "is not a whole manifest; run the recipe again to rebuild it.")
    if newer:
        raise InputError(
            f"{uri} has format version {manifest['format_version']}, and this shardmill reads up to "
            f"{FORMAT_VERSION}; upgrade shardmill."
        )
    return manifest


def _stays_inside(path: str) -> bool:
    return not {"", ".", ".."} & set(path.replace("\\", "/").split("/"))
