"""A store for dry runs: it reads the real one, and writes to a folder that is thrown away."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from shardmill.store.objects import Store


@dataclass(frozen=True)
class _DraftStore(Store):
    drafts: Store

    def uri(self, path: str) -> str:
        draft = self.drafts.uri(path)
        return draft if os.path.isfile(draft) else super().uri(path)

    def scratch(self) -> AbstractContextManager[Path]:  # type: ignore[override]
        return self.drafts.scratch()

    def _put(self, path: str, content: bytes | Path, *, replace: bool) -> None:
        self.drafts._put(path, content, replace=replace)


@contextmanager
def draft_of(store: Store) -> Iterator[Store]:
    with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
        yield _DraftStore(store.url, Store(folder))
