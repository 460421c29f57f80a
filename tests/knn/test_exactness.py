"""Every screen and back end gives the brute-force answer, to the bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.knn import cascade, cpu, engine, search, workers
from shardmill.knn.candidates import Pruning
from shardmill.knn.codes import Screen
from shardmill.knn.job import Frame
from support.knn import (
    AWKWARD,
    SCREENS,
    WAYS,
    as_points,
    assert_exact,
    assert_same,
    brute_force,
    clustered,
    count_plain_queries,
    forced,
    measure_all,
)


@pytest.mark.parametrize("kind", AWKWARD)
@settings(max_examples=6)
@given(data=st.data())
def test_awkward_data_gets_the_brute_force_answer(kind, data):
    rng = np.random.default_rng([data.draw(st.integers(0, 2**32)), *kind.encode()])
    n, d = rng.choice([2, 17, 95, 96, 97, 193, 250]), rng.choice([1, 2, 3, 15, 16, 33, 100])
    metric = rng.choice(["l2", "cosine"])
    x, queries = np.split(AWKWARD[kind](rng, n + 30, d), [n])
    queries = np.concatenate([queries, x[:5]]) if rng.random() < 0.4 else None
    k = min(rng.choice([1, 2, 7, 30, n]), n - (queries is None))
    with forced("plain"):
        expected = search(x, k, queries, metric)
    assert_exact(expected, x, k, queries, metric)
    for way in SCREENS:
        with forced(way):
            assert_same(search(x, k, queries, metric), expected)


@pytest.mark.parametrize("way", WAYS)
def test_exact_ties_go_to_the_lower_index(way):
    x = np.random.default_rng(0).integers(0, 3, size=(400, 5))
    with forced(way):
        found = search(x, 25)
    np.testing.assert_array_equal(found.indices, np.argsort(brute_force(x), kind="stable")[:, :25])


@pytest.mark.parametrize("way", SCREENS)
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_a_screen_proves_ordinary_data_by_itself(way, metric):
    x = clustered(500, 290)
    with forced("plain"):
        expected = search(x, 5, metric=metric)
    with forced(way) as patch:
        fallbacks = count_plain_queries(patch)
        assert_same(search(x, 5, metric=metric), expected)
    assert fallbacks == []


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize("screen", [Screen(40), Screen.int8_matrix(40)], ids=["float32", "int8"])
def test_codes_never_overstate_a_distance(kind, screen):
    x = AWKWARD[kind](np.random.default_rng(1), 96, 40)
    points, rows = as_points(x, "l2"), np.arange(96)
    frame = Frame.around(points, rows)
    values, scales, norms, errors = screen.encode(points, rows, frame)
    dots = values.astype(np.float32) @ values.astype(np.float32).T
    squares = norms + norms[:, None] - dots * scales * (2 * scales[:, None])
    with np.errstate(over="ignore"):
        distances = measure_all(x, x) * frame.scale
    assert (np.sqrt(squares.clip(0)) - errors - errors[:, None] < distances).all()


@pytest.mark.parametrize("way", [way for way in SCREENS if not way.startswith("torch")])
def test_wrong_guesses_of_the_radius_are_caught(way):
    x = clustered(300, 20)
    with forced(way) as patch:
        patch.setattr(Pruning, "after", lambda seen, k, screen: Pruning(3, 0.0, 0.0))
        fallbacks = count_plain_queries(patch)
        assert_exact(search(x, 10), x, 10)
    assert fallbacks[0] > 250


@pytest.mark.parametrize("threads", [1, 5])
def test_the_thread_count_changes_nothing(threads):
    x = clustered(700, 24).round()
    expected = search(x, 9)
    with forced(SCREENS[0]) as patch:
        patch.setattr(workers, "core_count", lambda: threads)
        assert_same(search(x, 9), expected)


@pytest.mark.parametrize("short_of", ["codes", "lists"])
def test_little_memory_changes_nothing(short_of):
    x = clustered(500, 300).round()
    expected = search(x, 12)
    with forced("float32") as patch:
        if short_of == "codes":
            patch.setattr(cascade, "CODE_BYTES", 0)
        else:
            patch.setattr(cpu, "LIST_BYTES", 0)
            patch.setattr(cpu, "LIST_BYTES_A_ROW", 0)
        patch.setattr(cpu.CpuIndex, "search_self", None)
        assert_same(search(x, 12), expected)


def test_data_too_fine_for_int8_is_proven_in_float32(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 24))[np.arange(1400) % 2] + 0.02 * rng.normal(size=(1400, 24))
    expected = search(x, 1)
    monkeypatch.setattr(engine, "PLAIN_WORK", -1)
    monkeypatch.setattr(cascade, "PILOT_FROM", 1000)
    fallbacks = count_plain_queries(monkeypatch)
    assert_same(search(x, 1), expected)
    assert fallbacks == []


def test_thousands_of_copies_are_not_measured_against_each_other(monkeypatch):
    x = np.concatenate([clustered(200, 16), np.ones((5000, 16), np.float32)])
    monkeypatch.setattr(engine, "PLAIN_WORK", -1)
    fallbacks = count_plain_queries(monkeypatch)
    found = search(x, 3)
    assert fallbacks == []
    assert found.indices[200:203].tolist() == [[201, 202, 203], [200, 202, 203], [200, 201, 203]]
    assert (found.indices[203:] == [200, 201, 202]).all()
    assert not found.distances[200:].any()


def test_denormal_distances_keep_their_order():
    x = np.random.default_rng(0).integers(0, 50, size=(200, 3)) * 5e-324
    for way in WAYS:
        with forced(way):
            found = search(x, 4)
        np.testing.assert_array_equal(found.indices, np.argsort(measure_all(x), kind="stable")[:, :4])


def test_torch_precision_settings_do_not_reach_the_bounds():
    import torch

    x = clustered(300, 32) * np.float32(0.02) + np.repeat(np.float32([[1], [-1]]), 150, axis=0)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with pytest.MonkeyPatch.context() as patch, torch.autocast("cpu"):
            patch.setattr(engine, "PLAIN_WORK", -1)
            patch.setattr(engine, "gpus_for", lambda *_: ["cpu"])
            assert_exact(search(x, 5), x, 5)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(before)


def test_real_features(data_dir):
    x = np.load(data_dir / "cifar10" / "dinov2_small_112.npy", mmap_mode="r")[:8000]
    found = search(x, 50, metric="cosine", device="cpu")
    truth = brute_force(x, x[:200], "cosine")
    np.fill_diagonal(truth, np.inf)
    np.testing.assert_array_equal(found.indices[:200], np.argsort(truth, kind="stable")[:, :50])
