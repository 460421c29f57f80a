"""A recipe's `keep_last`: gc for one dataset after its run, told in the run's summary."""

from shardmill.errors import InputError, ShardmillError
from shardmill.store import gc
from shardmill.store.files import redact
from shardmill.store.history import DATASETS, ORIGINALS, RECORDS
from shardmill.store.objects import Store

# A run that failed on Friday can still be resumed after the weekend, whatever `keep_days` is.
_UNFINISHED_DAYS = 7
_FOLDERS = {"cache": "cache", ORIGINALS: "downloads", RECORDS: "records"}


def apply_retention(
    store: Store, dataset: str, keep_last: int | None, keep_days: float, keep_downloads_days: float
) -> list[str]:
    """Call it after the run has given up its lease. Returns the notes for the summary."""
    if not keep_last:
        return []
    unfinished_days = max(keep_days, _UNFINISHED_DAYS)
    policy = gc.Policy(keep_last, keep_days, unfinished_days, dataset, keep_downloads_days, quick=True)
    try:
        garbage = gc.collect(store, policy, delete=True)
    # The version is published all the same.
    except InputError as error:
        return [f"keep_last deleted nothing: {error}"]
    except (ShardmillError, OSError) as error:
        return [redact(f"keep_last stopped part of the way ({error}); `shardmill gc` finishes it.")]
    deleted = [
        f"{_size(size)} of {_FOLDERS[folder]}"
        if folder in _FOLDERS
        else f"{folder.removeprefix(f'{DATASETS}/')} ({_size(size)})"
        for folder, size in garbage.bytes_by_folder().items()
    ]
    notes = [f"keep_last deleted {', '.join(deleted)}."] if deleted else []
    return notes + what_stays(garbage, "keep_downloads_days: 0")


def what_stays(garbage: gc.Garbage, no_grace: str) -> list[str]:
    """Sentences on the unused bytes that gc left. `no_grace` is the setting that ends the grace period."""
    lines = []
    if last_day := garbage.last_held_day():
        lines.append(
            f"{_size(garbage.held_bytes)} of downloads that no version uses are kept until {last_day} at the "
            f"latest, in case their URLs have died; {no_grace} frees them at once."
        )
    if garbage.postponed:
        lines.append(
            f"{_size(sum(garbage.postponed.values()))} stay in packs that there was no room to rewrite; "
            "free some space on the store's disk (for a bucket, in the temp folder), and run gc again."
        )
    return lines


def _size(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)
