"""Results that take seconds to make and are the same every time: kept once a machine."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

DIGEST_BYTES = 32


def cached(kind: str, key: object, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for this JSON key. A damaged entry is rebuilt, and an unwritable cache only costs time."""
    from filelock import FileLock
    from platformdirs import user_cache_path

    folder = Path(os.environ.get("SHARDMILL_CACHE") or user_cache_path("shardmill")).expanduser() / "models"
    path = folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.{kind}"
    if (content := _read(path)) is not None:
        return content
    with contextlib.ExitStack() as held:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(f"{path}.lock"))
        except OSError:
            locked = False
        else:
            locked = True
        if (content := _read(path)) is None:
            content = build()
            if locked:
                _write(path, content)
        return content


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            digest, content = file.read(DIGEST_BYTES), file.read()
    except OSError:
        return None
    return content if hashlib.sha256(content).digest() == digest else None


def _write(path: Path, content: bytes) -> None:
    partial = Path(f"{path}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines([hashlib.sha256(content).digest(), content])
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
