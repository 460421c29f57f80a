"""Row blocks, searches between sets of rows, and the incremental update."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import InputError
from shardmill.knn import Neighbors, engine, search
from shardmill.knn.graph import answer, job_between, label_agreement, search_rows, self_search
from shardmill.knn.incremental import Earlier
from support.knn import SCREENS, assert_same, clustered, forced

SOME_WAYS = ["plain", SCREENS[0], "float32", "torch int8"]


def search_between(x, asked, among, k, metric, device, earlier=None):
    return answer(job_between(x, asked, among, k, metric), device, earlier=earlier).found


def update(previous, previous_rows, x, k, metric, device):
    return self_search(x, k, metric, device, earlier=Earlier(previous, previous_rows))


@pytest.fixture
def pairs(monkeypatch):
    """How many pairs of rows each job was asked to compare."""
    counts, improve = [], engine.improve

    def counting(job, *rest):
        counts.append(len(job.query_rows) * len(job.base_rows))
        improve(job, *rest)

    monkeypatch.setattr(engine, "improve", counting)
    return counts


@pytest.mark.parametrize("way", SOME_WAYS)
def test_row_blocks_concatenate_to_the_full_search(way):
    x = clustered(330, 6).round()
    whole = search(x, 8)
    with forced(way):
        parts = [search_rows(x, rows, 8, "l2", "cpu") for rows in (range(100), range(0), np.arange(100, 330))]
        picked = search_rows(x, np.array([7, 300, 7]), 8, "l2", "cpu")
    assert_same(map(np.concatenate, zip(*parts, strict=True)), whole)
    assert_same(picked, (array[[7, 300, 7]] for array in whole))


@pytest.mark.parametrize("way", SOME_WAYS)
def test_a_search_between_rows_answers_in_rows_of_x(way):
    x = clustered(400, 5).round() + 0.5
    x[1] = np.nan
    asked, among = np.arange(399, 2, -3), np.arange(0, 400, 2)
    expected = search(x[among], 6, x[asked], "cosine")
    with forced(way):
        found = search_between(x, asked, among[::-1], 6, "cosine", "cpu")
    assert_same(found, (among[expected.indices], expected.distances))


@pytest.mark.parametrize("rows", [[-1], [50], [0.5], [[0]]])
def test_row_numbers_are_checked(rows):
    with pytest.raises(InputError, match="from 0 to 49"):
        search_rows(clustered(50, 4), np.array(rows), 3, "l2", "cpu")


@given(
    seed=st.integers(0, 2**32),
    way=st.sampled_from(SOME_WAYS),
    metric=st.sampled_from(["l2", "cosine"]),
    changes=st.tuples(*[st.integers(0, 4)] * 4),
    levels=st.sampled_from([3, 6, 1000]),
)
def test_an_update_is_the_full_search(seed, way, metric, changes, levels):
    rng, (added, removed, moved, doubled) = np.random.default_rng(seed), changes
    before = rng.integers(1, levels, size=(240, 4))
    order = np.delete(np.arange(240), rng.choice(240, removed, replace=False)).tolist()
    for _ in range(moved):
        order.insert(rng.integers(len(order)), order.pop(rng.integers(len(order))))
    for row in [-1] * added + order[:doubled]:
        order.insert(rng.integers(len(order)), row)
    previous_rows = np.array(order)
    x = before[previous_rows]
    x[previous_rows < 0] = rng.integers(1, levels, size=(added, 4))
    previous, expected = search(before, 4 + seed % 2, metric=metric), search(x, 4, metric=metric)
    with forced(way):
        assert_same(update(previous, previous_rows, x, 4, metric, "cpu"), expected)


def test_an_update_searches_few_pairs(pairs):
    x = clustered(1010, 8)
    previous, expected = search(x[:1000], 5), search(np.roll(x, 11, axis=0), 5)
    pairs.clear()
    # Ten new rows come first, after one old row that has moved from the end.
    previous_rows = np.roll(np.r_[:1000, [-1] * 10], 11)
    assert_same(update(previous, previous_rows, np.roll(x, 11, axis=0), 5, "l2", "cpu"), expected)
    assert sum(pairs) < 0.03 * 1010**2


@given(seed=st.integers(0, 2**32), changes=st.integers(0, 6), levels=st.sampled_from([3, 6, 1000]))
def test_an_update_between_two_sides_is_the_full_search(seed, changes, levels):
    rng = np.random.default_rng(seed)
    before, was_asked, was_base = (
        rng.integers(levels, size=(200, 4)),
        *(rng.random((2, 200)) < [[0.3], [0.8]]),
    )
    sides = np.flatnonzero(was_asked), np.flatnonzero(was_base)
    previous = search_between(before, *sides, 4, "l2", "cpu")
    rows = np.delete(np.arange(200), rng.choice(200, changes))
    swapped = rng.choice(len(rows), 2, replace=False)
    rows[swapped] = rows[swapped[::-1]]
    rows = np.insert(rows, rng.integers(len(rows), size=changes), -1)
    x = np.where(rows[:, None] < 0, rng.integers(levels, size=(len(rows), 4)), before[rows])
    # A few rows also join or leave each side.
    asked, among = (
        np.flatnonzero(side[rows] ^ (rng.random(len(rows)) < changes / 200)) for side in (was_asked, was_base)
    )
    found = search_between(x, asked, among, 4, "l2", "cpu", earlier=Earlier(previous, rows, *sides))
    assert_same(found, search_between(x, asked, among, 4, "l2", "cpu"))


def test_an_update_between_two_sides_searches_few_pairs(pairs):
    x, rows = clustered(1010, 8), np.r_[:1000, [-1] * 10]
    asked, among = np.arange(0, 1010, 5), np.flatnonzero(np.arange(1010) % 5)
    sides = asked[asked < 1000], among[among < 1000]
    earlier = Earlier(search_between(x[:1000], *sides, 5, "l2", "cpu"), rows, *sides)
    expected = search_between(x, asked, among, 5, "l2", "cpu")
    pairs.clear()
    assert_same(search_between(x, asked, among, 5, "l2", "cpu", earlier=earlier), expected)
    assert sum(pairs) < 0.03 * len(asked) * len(among)


@pytest.mark.parametrize("fault", ["smaller k", "rounded", "shuffled", "all new"])
def test_an_unhelpful_previous_graph_still_gives_the_full_search(fault):
    x, rows = clustered(120, 3).round(), np.arange(120)
    previous = search(x, 3 if fault == "smaller k" else 5)
    if fault == "rounded":
        previous = Neighbors(previous.indices, previous.distances.astype(np.float32))
    if fault == "shuffled":
        rows = np.random.default_rng(0).permutation(120)
    previous_rows = np.full(120, -1) if fault == "all new" else rows
    assert_same(update(previous, previous_rows, x[rows], 5, "l2", "cpu"), search(x[rows], 5))


@pytest.mark.parametrize("way", SOME_WAYS)
def test_progress_rises_to_one_on_the_callers_thread(way):
    calls = []
    with forced(way):
        self_search(
            clustered(300, 8), 4, "l2", "cpu", lambda done: calls.append((done, threading.get_ident()))
        )
    fractions, threads = zip(*calls, strict=True)
    assert list(fractions) == sorted(fractions)
    assert 0 <= fractions[0] < fractions[-1] == 1
    assert set(threads) == {threading.get_ident()}


def test_an_interrupt_ends_the_workers_and_the_next_search_works():
    def interrupt(_):
        raise KeyboardInterrupt

    x = clustered(600, 8)
    with forced(SCREENS[0]):
        with pytest.raises(KeyboardInterrupt):
            self_search(x, 4, "l2", "cpu", interrupt)
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("knn")]
        found = search(x, 4)
    assert_same(found, search(x, 4))


def test_label_agreement_counts_labelled_pairs_only():
    indices = np.array([[1, 2], [0, 3], [0, 1], [0, 1]])
    assert label_agreement(indices, np.array([0, 0, 1, -1])) == 2 / 5
    assert label_agreement(indices, np.full(4, -1)) is None
    assert label_agreement(np.empty((1, 0), np.int64), np.array([0])) is None
