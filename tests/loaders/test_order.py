import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.loaders.order import epoch_order, hashed, steps
from shardmill.loaders.views import Augment, choose_views


def order_of(count, block=5, shard=4, weights=None, seed=0, epoch=0, shuffle=True):
    blocks = np.arange(count) // block
    return epoch_order(blocks // shard, blocks, weights, seed=seed, epoch=epoch, shuffle=shuffle)


def by_rank(order, batch_size, world_size, start=0, drop_last=False):
    options = {"batch_size": batch_size, "world_size": world_size, "drop_last": drop_last}
    return [list(steps(order, start, rank=rank, **options)) for rank in range(world_size)]


def global_batches(order, *arguments, **options):
    return [
        sorted(row for step in together if not step.repeated for row in order.rows[step.positions])
        for together in zip(*by_rank(order, *arguments, **options), strict=True)
    ]


orders = st.builds(
    order_of,
    st.integers(1, 40) | st.integers(1, 1500),
    block=st.integers(1, 9),
    shard=st.integers(1, 50),
    seed=st.integers(0, 2**70),
    epoch=st.integers(0, 9),
    shuffle=st.booleans(),
)


@settings(max_examples=100)
@given(orders, st.integers(1, 20), st.integers(1, 7))
def test_every_sample_comes_once_and_ranks_keep_step(order, batch_size, world_size):
    count = len(order.rows)
    assert sorted(row for batch in global_batches(order, batch_size, world_size) for row in batch) == list(
        range(count)
    )
    taken = [step for rank in by_rank(order, batch_size, world_size) for step in rank]
    assert all(1 <= len(step.positions) <= batch_size for step in taken)
    last = count % (batch_size * world_size)
    repeats = [step for step in taken if step.repeated]
    assert len(repeats) == (max(0, world_size - last) if last else 0)
    assert all(step.end == count and len(step.positions) == 1 for step in repeats)


@given(orders, st.sampled_from([1, 2, 3, 4, 6, 12]), st.integers(1, 3), st.floats(0, 1), st.booleans())
def test_any_world_resumes_the_same_global_batches(order, world_size, multiple, stop, drop_last):
    size = 12 * multiple
    whole = global_batches(order, size, 1, drop_last=drop_last)
    done = int(stop * len(whole))
    start = min(done * size, len(order.rows))
    assert global_batches(order, size // world_size, world_size, start, drop_last) == whole[done:]
    assert not drop_last or [len(batch) for batch in whole] == [size] * (len(order.rows) // size)


def test_the_order_and_the_crops_are_fixed_for_good():
    # A change here breaks every saved state.
    assert hashed(np.arange(2), 1, 2).tolist() == [1144098325850660273, 15810120502376614252]
    small = order_of(12, block=2, shard=2, seed=1, epoch=2)
    assert small.rows.tolist() == [1, 11, 3, 6, 2, 10, 8, 7, 0, 4, 9, 5]
    places = np.arange(5000)
    plain, weighted = (
        order_of(5000, shard=40, weights=weights, seed=1, epoch=2) for weights in (None, (places % 7.0) ** 3)
    )
    assert (plain.lanes, plain.rows @ places) == (64, 30835830029)
    assert (weighted.rows @ places, weighted.copies @ places) == (30374872985, 9297204)
    views = choose_views(np.array([[500, 333], [1200, 1600]]), hashed(np.arange(2), 1), (224, 224), Augment())
    assert views[:, :5].tolist() == [[129, 36, 280, 285, 1], [152, 404, 959, 1135, 1]]


def test_seeds_and_epochs_share_no_order():
    found = {tuple(order_of(60, seed=seed, epoch=epoch).rows) for seed in range(4) for epoch in range(4)}
    assert len(found) == 16


def test_the_shuffle_mixes_well_yet_reads_few_shards_at_a_time():
    first, second = (order_of(100_000, block=40, shard=25, epoch=epoch).rows for epoch in range(2))
    assert abs(np.corrcoef(np.argsort(first), np.argsort(second))[0, 1]) < 0.3
    batches = first.reshape(-1, 50)
    assert np.mean([len(set(batch // 40)) for batch in batches]) > 48
    assert max(len(set(batch // 1000)) for batch in batches) <= 32
    next_batch = (np.argsort(second) // 50)[batches]
    assert np.mean([len(set(batch)) for batch in next_batch]) > 48


@pytest.mark.parametrize(
    ("nodes", "ranks", "batch_size"), [(4, 1, 1), (4, 1, 5), (4, 8, 32), (3, 2, 16), (16, 8, 2)]
)
def test_nodes_need_different_blocks(nodes, ranks, batch_size):
    order = order_of(20_011, block=20, shard=30)
    needed = [set() for _ in range(nodes)]
    for rank, taken in enumerate(by_rank(order, batch_size, nodes * ranks)):
        needed[rank // ranks].update(order.rows[np.concatenate([step.positions for step in taken])] // 20)
    assert sum(map(len, needed)) < 1.15 * 1001


@given(st.lists(st.sampled_from([0, 0.1, 1, 50]), min_size=1, max_size=200).filter(any), st.integers(0, 9))
def test_weights_give_each_row_its_share_to_within_one(weights, epoch):
    weights = np.array(weights)
    counts = np.bincount(order_of(len(weights), weights=weights, epoch=epoch).rows, minlength=len(weights))
    assert counts.sum() == len(weights)
    assert np.all(np.abs(counts - weights / weights.sum() * len(weights)) < 1 + 1e-9)
    assert not counts[weights == 0].any()


def test_a_rare_class_is_spread_through_a_weighted_epoch():
    rare = np.arange(20_000) % 20 == 0
    rows = order_of(20_000, block=20, shard=30, weights=np.where(rare, 19.0, 1.0)).rows
    assert np.all(np.abs(rare[rows].reshape(20, -1).mean(1) - 0.5) < 0.1)
    assert np.median([np.ptp(np.flatnonzero(rows == row)) for row in range(0, 2000, 20)]) > 10_000
