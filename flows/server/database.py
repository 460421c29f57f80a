"""The embedded server's SQLite database: whose it is, and how its writers take turns."""

import contextlib
import sqlite3
from collections.abc import AsyncGenerator
from pathlib import Path

from prefect.server.database.configurations import SQLITE_BEGIN_MODE, AioSqliteConfiguration
from prefect.server.database.dependencies import set_database_config
from prefect.settings import get_current_settings
from sqlalchemy.engine import make_url
from sqlalchemy.ext.asyncio import AsyncSession, AsyncSessionTransaction

# SQLite's header has a field for the program that a file belongs to.
_APPLICATION_ID = int.from_bytes(b"mill")


class _WritersWait(AioSqliteConfiguration):
    """Prefect's transactions read, and then write. If another has written in between, SQLite refuses at once,
    whatever its busy timeout. One that takes the lock when it begins waits for its turn instead.
    """

    @contextlib.asynccontextmanager
    async def begin_transaction(
        self, session: AsyncSession, with_for_update: bool = False
    ) -> AsyncGenerator[AsyncSessionTransaction, None]:
        async with super().begin_transaction(session, with_for_update) as transaction:
            # For this session alone: a reader that is opened inside it would wait for it.
            token = SQLITE_BEGIN_MODE.set("IMMEDIATE")
            try:
                await session.connection()
            finally:
                SQLITE_BEGIN_MODE.reset(token)
            yield transaction


def prepare() -> bool:
    """Returns whether an embedded server made this database. Any other is the user's own."""
    settings = get_current_settings()
    assert settings.server.database.connection_url
    url = settings.server.database.connection_url.get_secret_value()
    if not url.startswith("sqlite"):
        return False
    set_database_config(_WritersWait(connection_url=url))
    path = Path(make_url(url).database or "")
    return path == settings.home / "prefect.db" and claim_if_new(path, settings.server.database.timeout or 0)


def claim_if_new(path: Path, timeout: float) -> bool:
    """Whether the database was new, now or at an earlier call."""
    is_new = not path.exists()
    with contextlib.closing(sqlite3.connect(path, timeout)) as connection:
        if is_new:
            connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        return bool(connection.execute("PRAGMA application_id").fetchone()[0] == _APPLICATION_ID)
