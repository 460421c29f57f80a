"""shardmill gc"""

import sys
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from shardmill.cli.printing import print_facts, print_json, print_line, size_text

if TYPE_CHECKING:
    from shardmill.store.gc import Garbage


def gc(
    *,
    store: str | None = None,
    keep_last: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 3,
    keep_days: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 7,
    keep_downloads_days: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 30,
    dataset: str | None = None,
    yes: bool = False,
    json: bool = False,
) -> None:
    """Show the old versions, and the unused cache and downloads, that can go and, with --yes, delete them.

    It reads no recipe: a recipe's keep_last and keep_days protect nothing from it, but a pin does.

    Parameters
    ----------
    store
        The store. By default SHARDMILL_STORE, else ./shardmill-store.
    keep_last
        Keep this many versions of each dataset, as well as its latest and its pinned ones.
    keep_days
        Also keep the versions, and the work of unfinished runs, that are younger than this many days.
    keep_downloads_days
        Keep a download for this many days after a version last used it, since its URL may have died.
    dataset
        Delete the versions and downloads of this dataset only.
    yes
        Delete without asking.
    json
        Print the result as one JSON object.
    """
    from shardmill.store.gc import Policy, check_store, collect
    from shardmill.store.objects import open_store

    opened, policy = open_store(store), Policy(keep_last, keep_days, keep_days, dataset, keep_downloads_days)
    check_store(opened, dataset)
    garbage = collect(opened, policy, delete=yes)
    if json:
        print_json(_facts(garbage, deleted=yes))
        return
    _show(garbage, deleted=yes)
    if yes or not garbage.sizes:
        return
    if sys.stdin.isatty() and input("Delete these? [y/N] ").strip().lower() in ("y", "yes"):
        _show(collect(opened, policy, delete=True), deleted=True)
    else:
        print_line("Nothing was deleted; --yes deletes these.")


def _facts(garbage: "Garbage", *, deleted: bool) -> dict[str, object]:
    return {
        "deleted": deleted,
        "versions": garbage.versions,
        "bytes": sum(garbage.sizes.values()),
        "folders": garbage.bytes_by_folder(),
        "running": garbage.running,
        "held_bytes": garbage.held_bytes,
        "held_until": garbage.last_held_day(),
        "postponed_bytes": sum(garbage.postponed.values()),
    }


def _show(garbage: "Garbage", *, deleted: bool) -> None:
    from shardmill.store.retention import what_stays

    if sizes := garbage.bytes_by_folder():
        print_line("Deleted:" if deleted else "Would delete:")
        print_facts((f"  {folder}", size_text(size)) for folder, size in sizes.items())
    elif not garbage.postponed:
        print_line("Nothing can go under these --keep-last and --keep-days.")
    if deleted:
        print_line(f"Freed {size_text(sum(sizes.values()))}.")
    for line in what_stays(garbage, "--keep-downloads-days 0"):
        print_line(line)
    if garbage.running:
        print_line(
            f"A run of {', '.join(garbage.running)} is in progress, "
            "so its versions, the cache and the downloads stay."
        )
