"""One-file LMDB databases that both plain lmdb and lmdbdict open."""

import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from shardmill.extras import require_extra

if TYPE_CHECKING:
    import lmdb

_FIRST_MAP_BYTES = 1 << 26
_TRANSACTION_BYTES = 1 << 25


def write_lmdbdict(path: Path, items: Iterable[tuple[str, bytes]]) -> None:
    """Write ASCII keys and their raw values. The same items in the same order give the same file."""
    require_extra("lmdb", "Writing an LMDB file")
    import lmdb

    keys: set[str] = set()
    batch, size = [], 0
    with lmdb.open(str(path), subdir=False, lock=False, sync=False, map_size=_FIRST_MAP_BYTES) as database:
        for key, value in items:
            keys.add(key)
            batch.append((key, value))
            size += len(value)
            if size >= _TRANSACTION_BYTES:
                _put(database, batch)
                batch, size = [], 0
        # lmdbdict unpickles these. The keys are sorted, because a set's order differs between processes.
        settings = {"__key_dumps__": "ascii", "__key_loads__": "ascii"}
        settings |= {"__value_dumps__": "identity", "__value_loads__": "identity"}
        batch += [(name, pickle.dumps(value, protocol=4)) for name, value in settings.items()]
        _put(database, [*batch, ("__keys__", pickle.dumps(_SortedSet(keys), protocol=4))])


def read_lmdbdict(path: Path) -> Iterator[tuple[str, bytes]]:
    """The items that `write_lmdbdict` was given, in the order of their keys."""
    require_extra("lmdb", "Reading an LMDB file")
    import lmdb

    with lmdb.open(str(path), subdir=False, lock=False, readonly=True) as database, database.begin() as items:
        yield from ((key.decode(), value) for key, value in items.cursor() if not key.startswith(b"__"))


class _SortedSet:
    """Unpickles as a plain set, in which lmdbdict finds a key at once."""

    def __init__(self, keys: set[str]) -> None:
        self.keys = keys

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return set, (sorted(self.keys),)


def _put(database: "lmdb.Environment", batch: list[tuple[str, bytes]]) -> None:
    import lmdb

    while True:
        try:
            with database.begin(write=True) as transaction:
                for key, value in batch:
                    transaction.put(key.encode("ascii"), value)
            return
        except lmdb.MapFullError:
            database.set_mapsize(2 * database.info()["map_size"])
        except lmdb.Error as error:  # a full disk, say, which lmdb does not raise as an OSError
            raise OSError(
                f"{database.path()} can't be written ({error}); check the room on its disk."
            ) from error
