"""The embedded server's password, and its files, which other users of the machine must not read."""

import contextlib
import os
import secrets
from pathlib import Path

from filelock import FileLock

PASSWORD_FILE = "shardmill-password"


def new_password() -> str:
    return f"shardmill:{secrets.token_urlsafe(24)}"


def stored_password(home: Path) -> str:
    """Made once, so that a browser stays signed in and report links outlast a restart."""
    path = home / PASSWORD_FILE
    with FileLock(home / f"{PASSWORD_FILE}.lock"):
        if not (password := private(path).read_text().strip()):
            path.write_text(f"{(password := new_password())}\n")
    return password


def private(path: Path) -> Path:
    """The path, of a file that now exists and that only its owner can open."""
    os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
    path.chmod(0o600)
    return path


def protect_database(url: str) -> None:
    """One that exists was made with the usual permissions. SQLite gives its journal those of the database."""
    if url.startswith("sqlite"):
        path = url.partition(":///")[2].partition("?")[0]
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(FileNotFoundError, PermissionError):  # new, or another user's
                os.chmod(path + suffix, 0o600)
