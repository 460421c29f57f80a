"""`exact=False`: its recall, its exact distances, hard data, and updates."""

from dataclasses import replace
from unittest.mock import patch

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.cli.knn import knn
from shardmill.errors import InputError
from shardmill.knn import approximate, cells, graph, points, probing, search, walking
from shardmill.knn.cells import CellCodes, Hardware
from shardmill.knn.codes import Screen
from shardmill.knn.files import search_file
from shardmill.knn.incremental import Earlier
from shardmill.knn.job import Frame
from support.cells import shrink_cells
from support.knn import AWKWARD, RUNNABLE, as_points, assert_same, clustered

K = 12


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    shrink_cells(monkeypatch)


@pytest.fixture(scope="module")
def x():
    return clustered(4000, 24)


def build(x, k=K, metric="l2", earlier=None):
    job = graph.self_job(x, k, metric)
    return graph.answer(job, "cpu", earlier=earlier, recall=graph.RECALL, updatable=True)


def recall(found, truth, at=10):
    at = min(at, truth.distances.shape[1])
    return (found.distances[:, :at] <= truth.distances[:, at - 1 : at]).mean()


def assert_sound(found, x, queries=None, metric="l2"):
    """Full lists of distinct rows, in order, at their exact distances."""
    indices, distances = found
    askers = np.repeat(np.arange(len(indices)), indices.shape[1])
    asked = as_points(x if queries is None else queries, metric)
    assert indices.min() >= 0
    assert np.array_equal(
        distances.ravel(), points.measure(asked, askers, as_points(x, metric), indices.ravel())
    )
    assert (np.diff(np.sort(indices)) > 0).all()
    assert (np.lexsort((indices, distances)) == np.arange(indices.shape[1])).all()
    assert queries is not None or (indices.ravel() != askers).all()


def hardware(way, width):
    if way == "torch":
        return Hardware.on_torch(width, ["cpu", "cpu"])
    return Hardware.on_cpu(
        Screen.packed(width, RUNNABLE[way]) if way in RUNNABLE else Screen.int8_matrix(width)
    )


@pytest.mark.parametrize("way", [*RUNNABLE, "no instructions", "torch"])
def test_each_scanner_lists_the_nearest_rows_of_the_probed_cells(way, monkeypatch):
    if way == "torch":
        monkeypatch.setattr("shardmill.knn.cell_cuda.ESTIMATES", 3 * 96 * 150)
    rng, x = np.random.default_rng(0), clustered(1100, 300)
    homes = rng.choice([0, 2, 3, 4, 5], len(x), p=[0.6, 0.2, 0.145, 0.05, 0.005])
    base, rows, on = as_points(x, "l2"), np.arange(len(x)), hardware(way, 300)
    frame = Frame.around(base, rows)
    probes = np.array([rng.choice([-1, 0, 1, 2, 3, 4, 5], 3, replace=False) for _ in range(150)])

    listed, squares = CellCodes(base, rows, homes, 6, frame, on).nearest(
        on.encode_queries(base, rows[:150], frame), probes, 20
    )

    true = np.array([np.square((x - query) * frame.scale).sum(axis=1) for query in x[:150]])
    noise = 0.01 * true.mean()
    true[~(homes[None, :, None] == probes[:, None]).any(axis=2)] = np.inf
    np.testing.assert_allclose(squares, np.sort(true)[:, :20], atol=noise)
    np.testing.assert_allclose(
        squares, np.where(listed < 0, np.inf, np.take_along_axis(true, listed, 1)), atol=noise
    )
    assert (listed < 0).any()


@pytest.mark.parametrize(("way", "metric"), [(None, "l2"), (None, "cosine"), ("torch", "l2")])
def test_the_recall_is_reached_and_is_what_was_measured(x, way, metric, monkeypatch):
    if way:
        x = x[:1200]
        monkeypatch.setattr(Hardware, "choose", lambda width, *_: hardware(way, width))
    built = build(x, metric=metric)
    assert_sound(built.found, x, metric=metric)
    assert built.recall >= 0.95
    assert recall(built.found, search(x, K, metric=metric)) == pytest.approx(built.recall, abs=0.015)
    assert built.cells.probes < len(built.cells.centres) / 3


def test_queries_find_their_near_copies(x):
    queries = x[::4] + 0.1 * np.random.default_rng(0).normal(size=(1000, 24))
    found = search(x, K, queries, exact=False)
    assert_sound(found, x, queries)
    assert 0.94 < recall(found, search(x, K, queries)) < 1
    assert np.array_equal(found.indices[:, 0], np.arange(0, 4000, 4))


@pytest.mark.parametrize("way", RUNNABLE)
def test_a_walk_finds_what_a_few_cells_miss(x, way):
    job = graph.self_job(x, K, "l2")
    planned = graph.approximation(job, "cpu", graph.RECALL, updatable=False)
    frame, base, truth = planned.plan().frame, planned._search.base, search(x, 10)
    starts = planned._search.starts(job, slice(None), 3, lambda _: None)

    rows, squares = walking.Walker(job.base, base, frame, starts, hardware(way, 24)).nearest(
        job.base_rows, 15, 10
    )

    def share(lists):
        return (truth.indices[:, :, None] == lists[:, None]).any(axis=2).mean()

    assert share(base.members[starts.nearest[base.numbers[:-1]]]) < 0.8 < 0.95 < share(rows)
    assert (np.diff(np.sort(np.c_[rows, job.base_rows])) > 0).all()
    true = np.square((x[rows] - x[:, None]) * frame.scale).sum(axis=2)
    np.testing.assert_allclose(squares, true, atol=0.1 * true.mean())


@pytest.mark.parametrize("walks", [False, True])
def test_threads_parts_and_temporary_files_change_no_bit(x, walks, monkeypatch, tmp_path):
    monkeypatch.setattr(approximate, "WALK_FROM_PROBES", 0 if walks else 1000)
    whole = build(x)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for module in (approximate, cells, probing, walking):
        monkeypatch.setattr(module, "MEMORY_BYTES", 0)
    monkeypatch.setattr(approximate, "_TRUTH_VALUES", x.size // 2)
    np.save(tmp_path / "x.npy", x)
    job = graph.self_job(np.load(tmp_path / "x.npy", mmap_mode="r"), K, "l2")
    planner, worker = (graph.approximation(job, "cpu", graph.RECALL, updatable=True) for _ in range(2))
    worker.adopt(planner.plan())

    parts = [worker.search_part(*span) for span in [(0, 1), (1, 2), (2, 1500), (1500, 4000)]]

    assert bool(whole.cells.probes_before_walking) == walks
    assembled = worker.assemble(parts, lambda _: None)
    assert_same(assembled.found, whole.found)
    assert assembled.recall == whole.recall >= 0.95
    assert_sound(whole.found, x)


def test_a_low_recall_gets_more_probes(x, monkeypatch):
    monkeypatch.setattr(approximate.Approximation, "_tuned_probes", lambda _: 1)
    built = build(x)
    assert built.cells.probes > 2
    assert recall(built.found, search(x, K)) > 0.94


@pytest.mark.parametrize("tuned", [True, False])
def test_noise_is_searched_exactly(tuned, monkeypatch):
    if not tuned:
        monkeypatch.setattr(approximate.Approximation, "_tuned_probes", lambda _: 8)
    noise = np.random.default_rng(0).random((2000, 96))
    built = build(noise)
    assert built.recall is None
    assert_same(built.found, search(noise, K))


@pytest.mark.parametrize("spread", [0, 1e-7, 1e-2])
def test_a_crowd_that_the_codes_cannot_tell_apart_still_gets_its_neighbours(x, spread, monkeypatch):
    monkeypatch.setattr(approximate, "WALK_FROM_PROBES", 0)
    crowd = np.arange(0, 4000, 5)
    x = x.astype(np.float64)
    x[crowd] = x[0] + spread * np.random.default_rng(0).normal(size=(len(crowd), 24))
    built, truth = build(x), search(x, K)
    assert built.recall is not None
    assert_sound(built.found, x)
    assert (built.found.distances[crowd] <= truth.distances[crowd, -1:]).mean() > 0.97


def test_thousands_of_identical_rows_are_scanned_as_a_few(x):
    x = np.concatenate([x, np.repeat(x[:1], 3000, axis=0)])
    search_ = graph.approximation(graph.self_job(x, K, "l2"), "cpu", graph.RECALL, updatable=False)
    assert search_.plan()
    assert search_._search.base.sizes.sum() == 4000 + K


def test_k_may_be_larger_than_a_cell(x):
    built = build(x, k=100)
    assert built.recall is not None
    assert_sound(built.found, x)
    assert recall(built.found, search(x, 100), at=100) > 0.85


@settings(max_examples=40, deadline=None)
@given(
    kind=st.sampled_from(list(AWKWARD)),
    rows=st.sampled_from([2, 3, 50, 900]),
    width=st.sampled_from([1, 3, 20]),
    k=st.integers(1, 12),
    seed=st.integers(0, 99),
    walk_from=st.sampled_from([0, 1000]),
)
def test_awkward_inputs_get_sound_lists(kind, rows, width, k, seed, walk_from):
    x, k = AWKWARD[kind](np.random.default_rng(seed), rows, width), min(k, rows - 1)
    with patch.object(approximate, "WALK_FROM_PROBES", walk_from):
        found = search(x, k, exact=False)
    assert_sound(found, x)
    assert recall(found, search(x, k)) > 0.9


def test_auto_is_exact_up_to_its_limit_and_files_record_the_recall(x, monkeypatch, tmp_path, capsys):
    np.save(tmp_path / "x.npy", x)
    monkeypatch.setattr(graph, "AUTO_EXACT_ROWS", len(x))
    assert search_file(tmp_path / "x.npy", k=K, exact="auto").recall is None
    monkeypatch.setattr(graph, "AUTO_EXACT_ROWS", len(x) - 1)
    assert search_file(tmp_path / "x.npy", k=K).recall is None
    done = search_file(tmp_path / "x.npy", k=K, exact="auto")
    with h5py.File(done.out) as file:
        assert 0.95 <= file.attrs["recall"] == done.recall < 1
    knn(tmp_path / "x.npy", k=K, exact="false")
    assert f"a measured recall of {done.recall:.3f}" in capsys.readouterr().out
    with pytest.raises(InputError, match="exact is 'false'; it must be true, false or auto"):
        search(x, K, exact="false")


@pytest.fixture
def searched(monkeypatch):
    """The number of queries of each search through cells."""
    counts, improve = [], probing.CellSearch.improve

    def counting(self, job, *rest):
        counts.append(len(job.slots))
        improve(self, job, *rest)

    monkeypatch.setattr(probing.CellSearch, "improve", counting)
    return counts


def as_earlier(built, before, now, *sides):
    """`before` and `now` say which rows of a pool the two searches had."""
    numbers = np.full(max(before.max(), now.max()) + 1, -1)
    numbers[before] = np.arange(len(before))
    return Earlier(built.found, numbers[now], *sides, cells=built.cells, spare=built.spare)


@pytest.mark.parametrize(("gone", "new"), [(40, 40), (60, 0), (0, 60)])
def test_night_after_night_few_rows_are_searched_and_the_recall_holds(gone, new, searched, monkeypatch):
    rng, pool, now = np.random.default_rng(0), clustered(5000, 24), np.arange(4000)
    built = build(pool[now], metric="cosine")
    first = recall(built.found, search(pool[now], K, metric="cosine"), at=K)
    # No rebuild may hide a decay.
    monkeypatch.setattr(graph, "RECALL", 0.01)
    for night in range(10):
        before, now = now, rng.permutation(np.r_[now[gone:], 4000 + night * new + np.arange(new)])
        searched.clear()
        built = build(pool[now], metric="cosine", earlier=as_earlier(built, before, now))
        assert sum(searched) <= new + 5 * gone
    assert_sound(built.found, pool[now], metric="cosine")
    assert recall(built.found, search(pool[now], K, metric="cosine"), at=K) > first - 0.01


@pytest.mark.parametrize("kind", ["other classes", "noise"])
def test_new_rows_of_another_kind_reach_the_recall_too(x, kind):
    new = (
        3 * clustered(80, 24, seed=1) if kind != "noise" else np.random.default_rng(0).normal(0, 30, (80, 24))
    )
    both = np.concatenate([x, new.astype(np.float32)])
    earlier = as_earlier(build(x, metric="cosine"), np.arange(len(x)), np.arange(len(both)))

    built = build(both, metric="cosine", earlier=earlier)

    assert built.cells.changed == len(new)
    assert_sound(built.found, both, metric="cosine")
    truth = graph.search_rows(both, range(len(x), len(both)), K, "cosine", "cpu")
    assert recall(built.found._replace(distances=built.found.distances[len(x) :]), truth) >= 0.95


def test_a_new_training_row_reaches_the_list_of_its_old_copy(x, searched):
    def between(x, asked, among, earlier=None):
        job = graph.job_between(x, asked, among, K, "l2")
        return graph.answer(job, "cpu", earlier=earlier, recall=0.95, updatable=True)

    sides = np.arange(1000), np.arange(1000, 4000)
    earlier = as_earlier(between(x, *sides), np.arange(4000), np.arange(4050), *sides)
    x = np.concatenate([x, x[:50] + np.float32(0.05)])
    asked, among = np.r_[:1000, 1000:1010], np.r_[1010:4050]
    searched.clear()

    built = between(x, asked, among, earlier)

    assert sum(searched) < 30
    assert np.array_equal(built.found.indices[:50, 0], np.arange(4000, 4050))
    assert np.isin(built.found.indices, among).all()
    assert recall(built.found, search(x[among], K, x[asked])) > 0.94


def test_a_poor_or_much_changed_graph_is_made_anew_and_never_passes_for_exact(x):
    fresh, rows = build(x), np.arange(len(x))
    earlier = as_earlier(fresh, rows, rows)
    poor = earlier._replace(
        found=fresh.found._replace(indices=np.where(rows[:K] == 0, rows[:, None] + 4000, fresh.found.indices))
    )
    worn = earlier._replace(cells=replace(fresh.cells, changed=2001))
    for each in (poor, worn):
        assert_same(build(x, earlier=each).found, fresh.found)
    assert build(x, earlier=worn).cells.changed == 0
    assert_same(graph.self_search(x, K, "l2", "cpu", earlier=earlier), search(x, K))
