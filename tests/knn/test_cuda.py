"""What is particular to the CUDA back end, on CPU tensors."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from shardmill.errors import ShardmillError
from shardmill.knn import cascade, cuda, engine, groups, search, tiling
from shardmill.knn.codes import Screen
from shardmill.knn.job import Frame, SearchJob, no_neighbors
from shardmill.knn.shortlists import Block, Shortlist
from support.knn import (
    AWKWARD,
    as_points,
    assert_exact,
    assert_same,
    clustered,
    count_plain_queries,
    forced,
    measure_all,
)


def record_products(patch):
    shapes, product = [], tiling.product

    def recording(left, right):
        # What cuBLAS asks of int8, and CPU tensors don't.
        assert len(left) > 16
        assert left.shape[1] % 8 == len(right) % 8 == 0
        assert left.is_contiguous()
        assert right.is_contiguous()
        shapes.append(len(left) * len(right))
        return product(left, right)

    patch.setattr(tiling, "product", recording)
    return shapes


@pytest.mark.parametrize("kind", AWKWARD)
@settings(max_examples=3)
@given(seed=st.integers(0, 2**32))
def test_no_row_is_nearer_than_its_estimate_or_left_out_within_the_radius(kind, seed):
    rng = np.random.default_rng(seed)
    x, size = AWKWARD[kind](rng, 250, 40), rng.choice(groups.GROUP_SIZES)
    points, rows = as_points(x, "l2"), np.arange(250)
    job = SearchJob(points, rows, points, rows, True, no_neighbors(250, 3), rows)
    frame = Frame.around(points, rows)
    with np.errstate(over="ignore"):
        truth = measure_all(x, x) * frame.scale
    for screen in Screen(40), Screen.int8_matrix(40):
        with forced("torch int8") as patch:
            patch.setattr(groups, "GROUP_SIZES", [int(size)])
            index = cuda.TorchIndex(["cpu"], job, screen, frame)
            base = index.groups
            for block, found in tiling.Tiling(index.shards, 40, True, 1 << 30).mutually():
                own = slice(block.start, block.start + len(block.values))
                codes, asked = base.codes.part(own), base.rows[own]
                lists = base.lists(codes, *(tensor[: len(asked)].numpy() for tensor in found.close()))
                for i, distances in enumerate(truth[asked][:, base.rows]):
                    entries = lists.entries[i, : lists.counts[i]]
                    listed, estimates = entries & 0xFFFFFFFF, (entries >> 32).astype("i4").view("f4")
                    assert (estimates - codes.errors[i] - base.codes.errors[listed] < distances[listed]).all()
                    assert (np.delete(distances, listed) > lists.radii[i]).all()


def test_a_self_search_multiplies_each_pair_of_blocks_once():
    x = clustered(960, 24)
    with forced("torch int8", ["cpu"] * 3) as patch:
        shapes, fallbacks = record_products(patch), count_plain_queries(patch)
        assert_exact(search(x, 3), x, 3)
    assert fallbacks == []
    assert 55 <= sum(shapes) / 96**2 <= 65


def test_tiles_and_lists_keep_within_a_small_memory():
    x = clustered(900, 24)
    with forced("torch int8", ["cpu"]) as patch:
        patch.setattr(tiling, "MOST_PAIRS", 1 << 30)
        patch.setattr(cuda, "free_bytes", lambda device: 1 << 20)
        patch.setattr(tiling.Tiling, "mutually", None)
        shapes = record_products(patch)
        assert_exact(search(x, 3), x, 3)
    assert 14 * max(shapes) <= 1 << 19


@pytest.mark.parametrize("oddity", ["copies", "an outlier", "a row at the centre"])
def test_odd_rows_do_not_spoil_the_proof_for_the_rest(oddity):
    x = clustered(3000, 64)
    if oddity == "copies":
        x = x[:250].repeat(12, axis=0)
    else:
        x[7] = x[7] * 1e9 if oddity == "an outlier" else np.median(x, axis=0)
    with forced("torch int8", ["cpu"]) as patch:
        patch.setattr(tiling, "MOST_PAIRS", 400**2)
        fallbacks = count_plain_queries(patch)
        found = search(x, 20)
    assert_same(found, search(x, 20, device="cpu"))
    assert sum(fallbacks) <= 8


def test_the_host_never_waits_for_a_value():
    with torch.device("meta"):
        base = Block(torch.empty((384, 32), dtype=torch.int8), torch.empty(384), torch.empty(48), 0)
    tiles = tiling.Tiling([base], 20, True, 1 << 20)
    assert [found.close()[0].shape for _, found in tiles.mutually()] == [(96, 20)] * 4
    assert tiles.against(base.values, base.scales).close()[1].shape == (384, 20)


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch would look for the three GPUs")
def test_no_operation_mixes_the_tensors_of_two_gpus():
    with FakeTensorMode():
        base = Block(torch.empty((576, 32), dtype=torch.int8), torch.empty(576), torch.empty(72), 0)
        shards = [base.part(slice(192 * n, 192 * (n + 1))).to(f"cuda:{n}") for n in range(3)]
        with pytest.raises(RuntimeError, match="device"):
            tiling.product(shards[0].values, shards[1].values)
        tiles = tiling.Tiling(shards, 20, True, 1 << 20)
        assert [found.close()[0].shape for _, found in tiles.mutually()] == [(96, 20)] * 6
        assert tiles.against(base.values, base.scales).close()[1].shape == (576, 20)


@pytest.mark.parametrize("total", [None, 20_000])
def test_what_several_gpus_found_is_joined_with_its_bounds(total):
    """With so large a `total`, each keeps too few, which only its own bound tells."""
    values = torch.from_numpy(np.random.default_rng(0).integers(-127, 128, (288, 32), np.int8))
    base, keys = Block(values, torch.ones(288), torch.zeros(72), 0), -2 * tiling.product(values, values)
    found = [Shortlist(base.scales, 30, total) for _ in range(3)]
    for number, shortlist in enumerate(found):
        shard = base.part(slice(96 * number, 96 * (number + 1)))
        shortlist.offer(tiling.product(values, shard.values), shard)

    lowest, positions, beyond = tiling._joined(*found).close()

    assert lowest.equal(keys.gather(1, positions.long()).float())
    assert (keys.scatter(1, positions.long(), 1 << 30).amin(1) >= beyond).all()
    assert total or beyond.equal(keys.kthvalue(30).values.float())


def test_float_codes_lose_nothing_to_tf32():
    points, rows = as_points(clustered(100, 30), "l2"), np.arange(100)
    values = groups.encode(Screen(30), points, rows, Frame.around(points, rows)).values
    assert values.any()
    assert not (values.view(np.uint32) % 2**13).any()


def refuse(*_):
    raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")


def test_a_screen_that_the_device_lacks_or_gets_wrong_is_left_out(monkeypatch):
    int8, floats = Screen.int8_matrix(50), Screen(50)
    assert cuda.proven_screens(["cpu"], 50) == [int8, floats]
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "__matmul__", lambda a, b: a.bfloat16().float().mm(b))
        assert cuda.proven_screens(["cpu"], 50) == [int8]
    for broken in refuse, lambda a, b: a.int().mm(b.int()).clamp(max=32767):
        monkeypatch.setattr(torch, "_int_mm", broken)
        assert cuda.proven_screens(["cpu"], 50) == [floats]


def test_a_gpu_that_fails_is_passed_over_unless_it_was_asked_for(monkeypatch, caplog):
    monkeypatch.setattr(engine, "usable_gpus", lambda device: ["cpu"])
    assert engine.gpus_for("auto", engine.GPU_WORK) == ["cpu"]
    monkeypatch.setattr(cuda, "product", refuse)
    assert engine.gpus_for("auto", engine.GPU_WORK) == []
    assert "failed its self-test" in caplog.text
    with pytest.raises(ShardmillError, match="failed its self-test on cpu"):
        cascade.backend(8, engine.gpus_for("cuda", 1))
