import random

import torch
from hypothesis import given
from hypothesis import strategies as st

from shardmill.compat.detection import make_batch_data_sampler, make_data_sampler, samplers
from shardmill.compat.detection.samplers import DistributedSampler


class Heights(list):
    def get_img_info(self, index):
        return {"width": 2, "height": self[index]}


DATASETS = st.lists(st.integers(1, 3), min_size=1, max_size=30).map(Heights)


def test_batches_keep_to_a_group_and_to_the_order_with_repeats():
    dataset = Heights([1, 2, 3, 1, 1])
    batches = make_batch_data_sampler(dataset, [4, 1, 4, 0, 2, 1, 3], [1], 2)
    assert list(batches) == [[4, 4], [1, 2], [0, 3], [1]]
    assert list(make_batch_data_sampler(dataset, [1, 2], 1, 4)) == [[1, 2]]
    assert list(make_batch_data_sampler(dataset, [0, 1, 2], [], 2)) == [[0, 1], [2]]


@given(DATASETS, st.integers(1, 4), st.integers(1, 4), st.integers(0, 25), st.booleans())
def test_a_resumed_rank_continues_exactly(dataset, ranks, batch_size, start, seeded):
    def batches(start_iter):
        order = make_data_sampler(dataset, True, False)
        order = DistributedSampler(dataset, ranks, ranks - 1, True) if ranks > 1 else order
        generator = random.Random(5) if seeded else None
        return make_batch_data_sampler(dataset, order, [1], batch_size, 20, start_iter, generator)

    whole, resumed = list(batches(0)), batches(start)
    assert len(whole) == 20
    assert list(resumed) == list(resumed) == whole[start:]
    assert len(resumed) == len(whole[start:])


@given(DATASETS, st.integers(2, 4), st.integers(1, 4))
def test_ranks_take_equal_steps_and_share_out_every_pass(dataset, ranks, batch_size):
    share = -(-len(dataset) // ranks)
    seen = []
    for rank in range(ranks):
        order = DistributedSampler(dataset, ranks, rank, True)
        batches = list(make_batch_data_sampler(dataset, order, [1], batch_size, 5 * share))
        assert len(batches) == 5 * share
        seen.append([index for batch in batches for index in batch])
    for start in range(0, 5 * share, share):
        assert {index for own in seen for index in own[start : start + share]} == set(range(len(dataset)))


def test_passes_differ_and_a_generator_changes_them():
    dataset = Heights([1] * 20)

    def passes(generator):
        return list(
            make_batch_data_sampler(dataset, make_data_sampler(dataset, True, False), [], 20, 2, 0, generator)
        )

    assert len({tuple(batch) for batch in passes(None) + passes(random.Random(1))}) == 4


def test_ranks_that_do_not_share_out_the_data_still_get_orders_of_their_own(monkeypatch):
    dataset, orders = Heights([1] * 20), set()
    for rank in range(2):
        monkeypatch.setattr(samplers, "world", lambda rank=rank: (rank, 2))
        sampler = make_data_sampler(dataset, True, False)
        orders.update(map(tuple, make_batch_data_sampler(dataset, sampler, [], 20, 3)))
    assert len(orders) == 6


def test_a_sampler_that_draws_anew_each_time_still_gives_every_iteration():
    dataset = Heights([1, 3] * 4)
    for seed in range(10):
        sampler = torch.utils.data.WeightedRandomSampler(
            [1] * 8, 4, generator=torch.Generator().manual_seed(seed)
        )
        assert len(list(make_batch_data_sampler(dataset, sampler, [1], 2, 30))) == 30
