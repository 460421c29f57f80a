"""`neighbors.exact` in a run."""

from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from prefect.task_runners import ThreadPoolTaskRunner

from shardmill import flows
from shardmill.knn import approximate, graph, search
from shardmill.store.versions import open_version
from support.cells import shrink_cells
from support.knn import clustered
from support.runs import NO_AUDIT, recipe_for

COUNT = 300
stage = import_module("shardmill.tasks.neighbors")


@pytest.fixture
def recipe(tmp_path, store, monkeypatch):
    shrink_cells(monkeypatch, cell_rows=4, probes=2)
    keys = [f"any/{number:03}.png" for number in range(COUNT)]
    (tmp_path / "photos/any").mkdir(parents=True)
    for number, key in enumerate(keys):
        Image.new("RGB", (8, 8), (number % 256, number // 256, 0)).save(tmp_path / "photos" / key)
    with h5py.File(tmp_path / "own.h5", "w") as file:
        file["vectors"], file["keys"] = clustered(COUNT, 16), keys
    features = {"uri": str(tmp_path / "own.h5"), "column": "vectors", "key": "keys"}
    options = {"embed": {"features": features}, "neighbors": {"k": 5}, "splits": {"val": 0.2}}
    return recipe_for(tmp_path / "photos", store, **options, audit=NO_AUDIT | {"outliers": "flag"})


def graph_of(result):
    with h5py.File(Path(result.uri, "neighbors.h5")) as file:
        return file["features"][:], file["indices"][:]


def recalls(result):
    return open_version(result.uri).manifest.get("recall", {})


def test_a_large_graph_records_its_recall_and_is_updated_the_next_night(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "AUTO_EXACT_ROWS", 100)
    monkeypatch.setattr(stage, "EXACT_PAIRS_TO_TRAIN", 0)
    monkeypatch.setattr(approximate, "MOST_SCANNED", 0.9)
    late = (tmp_path / "photos/any/000.png").rename(tmp_path / "late.png")
    first = flows.run(recipe)
    assert 0.95 <= recalls(first)["graph"] < 1
    assert recalls(first)["to_train"] >= 0.99
    assert any(f"{recalls(first)['graph']:.1%}" in note for note in first.notes)

    late.rename(tmp_path / "photos/any/000.png")
    (tmp_path / "photos/any/001.png").unlink()
    k_means = approximate.k_means
    monkeypatch.setattr(approximate, "k_means", None)
    monkeypatch.setattr(graph, "RECALL", 0.9)
    monkeypatch.setattr(stage, "RECALL_TO_TRAIN", 0.9)
    second = flows.run(recipe)

    features, indices = graph_of(second)
    exact = search(features, 5, metric="cosine").indices
    assert (indices[:, :, None] == exact[:, None]).any(axis=1).mean() == pytest.approx(
        recalls(second)["graph"]
    )

    # A fresh graph misses other neighbours than the updated one, so the audit of that one no longer holds.
    monkeypatch.setattr(approximate, "k_means", k_means)
    assert flows.run(recipe, refresh="neighbors", until="audit").stages["audit"]["computed"] > 0


def test_auto_keeps_a_stored_exact_graph(recipe, monkeypatch):
    exact = flows.run(recipe, overrides=["neighbors.exact=true"], until="neighbors")
    monkeypatch.setattr(graph, "AUTO_EXACT_ROWS", 100)
    auto = flows.run(recipe, until="neighbors")
    assert (exact.stages["neighbors"]["computed"], auto.stages["neighbors"]["computed"]) == (COUNT, 0)


class Threads:
    """Stands in for a cluster of two machines."""

    def __init__(self):
        self.tasks = []

    def searchers(self):
        return 2

    tasks_at_once = searchers

    def result(self, future):
        return future.result()

    @contextmanager
    def submitting(self, *, gpu):
        with ThreadPoolTaskRunner() as runner:
            yield lambda task, given: self.tasks.append(task.fn.__name__) or runner.submit(task, given)


def test_a_cluster_gives_the_same_graph_and_leaks_are_still_searched_exactly(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(approximate, "WALK_FROM_PROBES", 0)
    local = flows.run(recipe, overrides=["neighbors.exact=false"])
    cluster, compute_graphs = Threads(), stage.compute_graphs

    def on_the_cluster(executor, *rest):
        executor.cluster = cluster
        return compute_graphs(executor, *rest)

    monkeypatch.setattr(stage, "compute_graphs", on_the_cluster)
    settings = ["neighbors.exact=false", "compute.part_size=5"]
    spread = flows.run(recipe, store=tmp_path / "other", overrides=settings)

    assert cluster.tasks.count("search_cells") == 4
    assert np.array_equal(graph_of(spread)[1], graph_of(local)[1])
    assert list(recalls(spread)) == ["graph"]
