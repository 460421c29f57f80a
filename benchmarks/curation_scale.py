"""The time and peak memory of list, audit, select and the report on a large made-up table. Linux only."""

import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import common
import pyarrow as pa
import pyarrow.compute as pc
from curation_made_up import MadeUp

from shardmill.recipe import Recipe
from shardmill.report import ReportInputs, render_report
from shardmill.samples.pixels import read_previews
from shardmill.samples.schema import published_table
from shardmill.store.objects import Store
from shardmill.tasks.audit import _audit
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.list_sources import _list
from shardmill.tasks.select import _select
from shardmill.tasks.support.arrays import mapped, mapped_neighbors
from shardmill.tasks.support.state import Graphs, Run, RunState
from shardmill.tasks.support.table import StoredTable


@contextmanager
def measured(stage: str, figures: list[tuple[object, ...]]) -> Iterator[None]:
    """The peak is the kernel's, for the whole process, with the pages of mapped files."""
    pa.default_memory_pool().release_unused()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start, cpu = time.perf_counter(), time.process_time()
    yield
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    figures.append((stage, time.perf_counter() - start, time.process_time() - cpu, int(peak) / 2**20))
    print("{}: {:.1f} s, {:.1f} s of CPU, {:.2f} GiB".format(*figures[-1]), flush=True)


def report(run: Run, samples: StoredTable, previous: StoredTable, graphs: Graphs, classes: list[str]) -> str:
    with mapped(graphs.matrix) as features, mapped_neighbors(graphs.graph) as graph:
        inputs = ReportInputs(
            name=run.recipe.name,
            version="new",
            samples=samples.load(),
            classes=classes,
            notes=[],
            features=features,
            neighbor_indices=graph.indices,
            previews=lambda rows: read_previews(run.store, rows),
            previous=("old", published_table(previous.load())),
        )
        return render_report(inputs)


def main() -> None:
    parser = common.parser(__doc__, data=False)
    parser.add_argument("--rows", type=int, default=500_000, help="each takes 5 KB of the temporary folder")
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--width", type=int, default=384)
    given = parser.parse_args()
    if given.rows < 100 * given.classes:
        parser.error("an image's neighbours come from its class, so give 100 rows or more for each class")
    figures: list[tuple[object, ...]] = []
    with tempfile.TemporaryDirectory() as folder:
        table, store = Path(folder, "images.csv"), Store(str(Path(folder, "store")))
        recipe = {"name": "large", "sources": [{"kind": "table", "uri": str(table)}]}
        run = Run(Recipe.model_validate(recipe | {"select": {"fraction": 0.1}}), store)
        made_up = MadeUp(given.rows, given.classes, given.width)
        made_up.write_csv(table)
        with measured("list", figures):
            state = RunState.before_listing(run)
            state = _list(state, Executor(run, "list", state.ledger))
        listing = state.listing
        ingested, graphs = made_up.ingested(store, listing), made_up.graphs(store)
        title = f"{given.rows:,} samples, {made_up.images:,} images, {given.classes:,} classes"
        del made_up
        classes = listing.summary["classes"]
        state = replace(state, table=ingested, graphs=graphs, trail=("list", "ingest", "embed", "neighbors"))
        with measured("audit", figures):
            state = _audit(state, Executor(run, "audit", state.ledger))
        with measured("select", figures):
            selected = _select(state, Executor(run, "select", state.ledger)).table
        with measured("report", figures):
            report(run, selected, ingested, graphs, classes)
        counts = pc.value_counts(selected.load("status")["status"]).to_pylist()
    common.show(title, ["stage", "seconds", "CPU seconds", "peak resident, GiB"], figures)
    print(", ".join(f"{count['counts']:,} {count['values']}" for count in counts))


if __name__ == "__main__":
    main()
