"""The CUDA back end on a real GPU. test_exactness.py runs the same code on CPU tensors."""

import numpy as np
import pytest
import torch

from shardmill.knn import search
from support.knn import AWKWARD, assert_exact, assert_same, clustered, count_plain_queries, forced

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("kind", AWKWARD)
@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_awkward_data(kind, metric):
    x = AWKWARD[kind](np.random.default_rng(0), 301, 37)
    assert_exact(search(x, 9, metric=metric, device="cuda"), x, 9, metric=metric)


def test_the_gpu_proves_the_cpus_answer_by_itself(monkeypatch):
    x = clustered(60_001, 384)
    expected = search(x, 50, device="cpu")
    fallbacks = count_plain_queries(monkeypatch)
    assert_same(search(torch.from_numpy(x).cuda(), 50, device="cuda"), expected)
    assert fallbacks == []


def test_tf32_does_not_reach_the_bounds(monkeypatch):
    x = clustered(300, 32) * np.float32(0.02) + np.repeat(np.float32([[1], [-1]]), 150, axis=0)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with forced("torch float", ["cuda:0"]):
        assert_exact(search(x, 5), x, 5)
