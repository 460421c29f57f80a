"""shardmill forget"""

import sys
from collections import Counter
from typing import TYPE_CHECKING

from shardmill.cli.printing import print_facts, print_line, size_text

if TYPE_CHECKING:
    from shardmill.takedown import Plan
    from shardmill.takedown.catalog import Entry


def forget(dataset: str, /, *images: str, yes: bool = False) -> None:
    """Take images down: delete them and their copies from the whole store, and keep them from returning.

    It shows what it would delete, and asks. Your source files are never deleted.

    Parameters
    ----------
    dataset
        A dataset's folder.
    images
        Each image's id, path, URL or SHA-256.
    yes
        Delete without asking.
    """
    from shardmill import takedown

    plan = takedown.plan_takedown(dataset, images)
    _show(plan)
    if not (
        yes or (sys.stdin.isatty() and input("Delete these for good? [y/N] ").strip().lower() in ("y", "yes"))
    ):
        print_line("Nothing was deleted; --yes deletes these.")
        return
    for old, new in takedown.forget(dataset, images, plan).items():
        print_line(
            f"{'The latest' if old.is_latest else 'The pinned'} version of {new.name} is now {new.uri}"
        )
    print_line("Forgotten. Exports and other copies outside the store are yours to replace.")


def _show(plan: "Plan") -> None:
    from shardmill.store.files import redact

    samples = {
        (entry.history.name, row["id"]): redact(row["source"])
        for entry, rows in plan.holding.items()
        for row in rows.select(["id", "source"]).to_pylist()
    }
    print_line("Samples to forget, copies included:" if samples else "No version holds these images.")
    print_facts((f"  {dataset} {id}", source) for (dataset, id), source in sorted(samples.items()))

    facts = [(f"datasets/{entry}", _fate(plan, entry)) for entry in plan.holding]
    facts += [(f"datasets/{entry}", "unfinished") for entry in plan.unfinished]
    facts += [
        (folder, f"{found.rows:,} of its records, {size_text(found.bytes)}")
        for folder, found in plan.segments.items()
    ]
    for objects, depth, remark in (
        (plan.archives, 3, "a downloaded archive, whose other files the next run fetches again"),
        (plan.results, 2, "which a run makes again"),
    ):
        sizes: Counter[str] = Counter()
        for path, info in objects.items():
            sizes["/".join(path.split("/")[:depth])] += info.size
        facts += [(folder, f"{size_text(size)}, {remark}") for folder, size in sorted(sizes.items())]
    if facts:
        print_line(f"To delete in {plan.store.url}:")
        print_facts((f"  {path}", fact) for path, fact in facts)
    print_line("Your source files are not deleted; runs will leave these images out.")


def _fate(plan: "Plan", entry: "Entry") -> str:
    role = " and ".join(["latest"] * entry.is_latest + ["pinned"] * entry.is_pinned)
    if entry in plan.replaced:
        return f"{role}: replaced by a version without them"
    return f"{role}: it keeps no other sample" if role else "an older version"
