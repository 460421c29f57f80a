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
    dataset: str | None = None,
    yes: bool = False,
    json: bool = False,
) -> None:
    """Show the old versions and unused cache that can go and, with --yes, delete them.

    It reads no recipe: a recipe's keep_last and keep_days protect nothing from it, but a pin does.

    Parameters
    ----------
    store
        The store. By default SHARDMILL_STORE, else ./shardmill-store.
    keep_last
        Keep this many versions of each dataset, as well as its latest and its pinned ones.
    keep_days
        Also keep the versions, and the work of unfinished runs, that are younger than this many days.
    dataset
        Delete the versions of this dataset only.
    yes
        Delete without asking.
    json
        Print the result as one JSON object.
    """
    from shardmill.store.gc import Policy, check_store, collect
    from shardmill.store.objects import open_store

    opened, policy = open_store(store), Policy(keep_last, keep_days, keep_days, dataset)
    check_store(opened, dataset)
    garbage = collect(opened, policy, delete=False)
    if not json:
        _show(garbage)
    asks = garbage.sizes and not yes and not json and sys.stdin.isatty()
    delete = yes or bool(asks and input("Delete these? [y/N] ").strip().lower() in ("y", "yes"))
    if delete:
        garbage = collect(opened, policy, delete=True)
    size = sum(garbage.sizes.values())
    if json:
        print_json(
            {"deleted": delete, "versions": garbage.versions, "bytes": size, "running": garbage.running}
        )
    elif delete:
        print_line(f"Freed {size_text(size)}.")
    elif garbage.sizes:
        print_line("Nothing was deleted; --yes deletes these.")


def _show(garbage: "Garbage") -> None:
    if sizes := garbage.bytes_by_folder():
        print_line("Would delete:")
        print_facts((f"  {folder}", size_text(size)) for folder, size in sizes.items())
    else:
        print_line("Nothing can go under these --keep-last and --keep-days.")
    if garbage.running:
        print_line(
            f"A run of {', '.join(garbage.running)} is in progress, so its versions and the cache stay."
        )
