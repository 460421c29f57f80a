import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.loaders.buckets import bucket_steps, nearest_buckets
from shardmill.loaders.order import bucket_lengths, epoch_order, hashed
from shardmill.loaders.views import Augment, choose_views


def order_of(count, block=5, shard=4, weights=None, seed=0, epoch=0, shuffle=True, buckets=None):
    blocks = np.arange(count) // block
    buckets = np.zeros(count, int) if buckets is None else buckets
    return epoch_order(blocks // shard, blocks, weights, buckets, seed=seed, epoch=epoch, shuffle=shuffle)


def by_rank(order, batch_size, world_size, start=0, drop_last=False, buckets=None):
    options = {"batch_size": batch_size, "world_size": world_size, "drop_last": drop_last}
    buckets, starts = (np.zeros(len(order.rows), int), [start]) if buckets is None else (buckets, start)
    return [list(bucket_steps(order, buckets, starts, rank=rank, **options)) for rank in range(world_size)]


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


@st.composite
def bucketed(draw):
    """An order, each row's bucket, and the four buckets' lengths. They may be rare, empty or in runs."""
    count, seed = draw(st.integers(1, 40) | st.integers(1, 600)), draw(st.integers(0, 99))
    chance = np.random.default_rng(seed)
    buckets = chance.choice(4, count, p=chance.dirichlet([0.4] * 4))
    buckets = np.sort(buckets) if draw(st.booleans()) else buckets
    weights = chance.random(count) ** 8 if draw(st.booleans()) else None
    order = order_of(count, weights=weights, seed=seed, shuffle=draw(st.booleans()), buckets=buckets)
    return order, buckets, bucket_lengths(buckets, weights, 4)


def delivered(ranks):
    """The positions of each step."""
    return [
        sorted(position for step in together if not step.repeated for position in step.positions)
        for together in zip(*ranks, strict=True)
    ]


@settings(max_examples=60)
@given(bucketed(), st.integers(1, 12), st.integers(1, 7), st.booleans())
def test_a_step_has_one_bucket_on_all_ranks_and_every_sample_comes_once(epoch, batch_size, world, drop_last):
    order, buckets, lengths = epoch
    ranks = by_rank(order, batch_size, world, [0] * 4, drop_last, buckets)
    for together in zip(*ranks, strict=True):
        found = {bucket for step in together for bucket in buckets[order.rows[step.positions]]}
        assert found == {step.bucket for step in together} == {together[0].bucket}
        assert all(1 <= len(step.positions) <= batch_size for step in together)
    positions = [position for step in delivered(ranks) for position in step]
    size = batch_size * world
    assert len(set(positions)) == len(positions) == len(buckets) - drop_last * sum(n % size for n in lengths)
    assert len(ranks[0]) == sum(n // size if drop_last else -(-n // size) for n in lengths)


@settings(max_examples=60)
@given(bucketed(), st.sampled_from([1, 2, 3, 4, 6, 12]), st.floats(0, 1), st.booleans(), st.integers(1, 9))
def test_buckets_resume_on_any_world_and_batch_size(epoch, world_size, stop, drop_last, other_size):
    order, buckets, _ = epoch
    (whole,) = by_rank(order, 12, 1, [0] * 4, drop_last, buckets)
    done, starts = int(stop * len(whole)), [0] * 4
    for step in whole[:done]:
        starts[step.bucket] = step.end
    resumed = by_rank(order, 12 // world_size, world_size, starts, drop_last, buckets)
    assert delivered(resumed) == delivered([whole[done:]])
    regrouped = delivered([whole[:done]]) + delivered(by_rank(order, other_size, 2, starts, False, buckets))
    assert sorted(position for step in regrouped for position in step) == list(range(len(buckets)))


@given(
    st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 1e-6, 1, 50])), min_size=1), st.integers(0, 9)
)
def test_weighted_buckets_keep_their_lengths_and_their_shares(rows, epoch):
    buckets, weights = map(np.array, zip((0, 1.0), *rows, strict=True))
    order = order_of(len(buckets), weights=weights, epoch=epoch, buckets=buckets)
    lengths, shares = np.bincount(buckets[order.rows], minlength=6), np.bincount(buckets, weights, 6)
    assert (lengths.tolist(), lengths.sum()) == (bucket_lengths(buckets, weights, 6), len(buckets))
    assert weights[order.rows].all() and np.array_equal(lengths > 0, shares > 0)
    expected = shares / shares.sum() * len(buckets)
    assert np.abs(lengths - expected).max() <= 1 + np.count_nonzero(expected[shares > 0] < 1)


def test_a_picture_takes_the_nearest_proportions_and_is_not_enlarged_needlessly():
    shapes = [(512, 512), (448, 576), (256, 256), (576, 448), (1024, 1024)]
    sizes = [(640, 480), (480, 640), (9000, 1), (113, 100), (114, 100), (511, 511), (512, 512), (4000, 4000)]
    assert nearest_buckets(np.array(sizes), shapes).tolist() == [1, 3, 1, 2, 1, 2, 0, 4]


def mixed_buckets(count, shares=(0.6, 0.25, 0.14, 0.01)):
    return np.searchsorted(np.cumsum(shares), hashed(np.arange(count)) / 2**64)


def test_the_steps_of_buckets_are_fixed_for_good():
    # A change here breaks every saved state that has buckets.
    buckets, places = mixed_buckets(9000), np.arange(9000)
    found = []
    for weights in (None, (places % 7.0) ** 3):
        order = order_of(9000, shard=40, weights=weights, seed=1, epoch=2, buckets=buckets)
        found.append(
            order.rows[np.concatenate(delivered(by_rank(order, 10, 1, [0] * 4, False, buckets)))] @ places
        )
    assert found == [176272240864, 179105200829]


def test_buckets_mix_through_an_epoch_and_follow_its_order():
    buckets = mixed_buckets(40_000)
    (taken,) = by_rank(order_of(40_000, block=20, shard=30), 20, 1, [0] * 4, False, buckets)
    for part in np.array_split([step.bucket for step in taken], 10):
        assert np.abs(np.bincount(part, minlength=4) / len(part) - (0.6, 0.25, 0.14, 0.01)).max() < 0.05
    # A sample that came early would have its piece fetched, and perhaps evicted, before the rest are due.
    early = np.concatenate([step.positions for step in taken]) - np.arange(40_000)
    assert early.max() < 4096 and np.quantile(np.abs(early), 0.9) < 1000


@pytest.mark.parametrize(("nodes", "ranks", "batch_size"), [(4, 1, 5), (4, 8, 32), (3, 2, 16)])
def test_with_buckets_nodes_still_need_different_blocks(nodes, ranks, batch_size):
    order, buckets = order_of(20_011, block=20, shard=30), mixed_buckets(20_011)
    needed = [set() for _ in range(nodes)]
    for rank, taken in enumerate(by_rank(order, batch_size, nodes * ranks, [0] * 4, False, buckets)):
        needed[rank // ranks].update(order.rows[np.concatenate([step.positions for step in taken])] // 20)
    assert sum(map(len, needed)) < 1.2 * 1001
