"""Results that take seconds to make and are the same every time: kept once a machine."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from shardmill.errors import InputError
from shardmill.store.files import machine_cache, writing

DIGEST_BYTES = 32


def cached(kind: str, key: object, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for this JSON key. Damage, or a cache that can't be written, costs only time."""
    from filelock import FileLock

    path = _path(kind, key)
    if (content := _read(path)) is not None:
        return content
    with contextlib.ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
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


def is_cached(kind: str, key: object) -> bool:
    return _read(_path(kind, key)) is not None


def _path(kind: str, key: object) -> Path:
    return machine_cache() / "models" / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.{kind}"


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            digest, content = file.read(DIGEST_BYTES), file.read()
    except OSError:
        return None
    return content if hashlib.sha256(content).digest() == digest else None


def _write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError, InputError), writing(str(path)) as partial, partial.open("wb") as file:
        file.writelines([hashlib.sha256(content).digest(), content])
