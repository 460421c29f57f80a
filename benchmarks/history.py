"""How Prefect's embedded database grows with each run, and that it stops growing.

    python benchmarks/history.py RECIPE

Each run publishes a new version into a temporary store. The server is started again for each round of
runs, and keeps one round's worth. Sizes are of the pages in use, since SQLite reuses the others.
"""

import argparse
import contextlib
import os
import sqlite3
import tempfile
from pathlib import Path


def used_bytes(database: Path) -> int:
    with contextlib.closing(sqlite3.connect(database)) as connection:
        pages, free, size = (
            connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
    return int((pages - free) * size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe", help="a small one, with at least rounds × runs + 2 images to keep")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--runs", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(PREFECT_HOME=folder, SHARDMILL_KEEP_RUNS=str(options.runs))
        os.environ.pop("PREFECT_API_URL", None)
        from shardmill import flows
        from shardmill.flows import server

        def size_after(totals: range) -> int:
            for total in totals:
                flows.run(options.recipe, store=f"{folder}/store", overrides=[f"select.total={total}"])
            if embedded := server.embedded():
                embedded.stop()
            return used_bytes(Path(folder, "prefect.db"))

        before = size_after(range(2, 3))
        for first in range(3, 3 + options.rounds * options.runs, options.runs):
            size = size_after(range(first, first + options.runs))
            each = (size - before) / options.runs
            print(
                f"{first + options.runs - 2:3} runs: {size / 1e3:,.0f} kB, {each / 1e3:+,.0f} kB a run",
                flush=True,
            )
            before = size


if __name__ == "__main__":
    main()
