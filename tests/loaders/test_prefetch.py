import dataclasses
from collections import OrderedDict, namedtuple

import pytest
import torch

from shardmill.loaders import Prefetcher

Pair = namedtuple("Pair", "left right")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@dataclasses.dataclass(frozen=True)
class Target:
    boxes: torch.Tensor


class Masked:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        return Masked(self.tensor.to(device))


def nested():
    one = torch.ones(2)
    return OrderedDict(a=Pair(one, [one, "text"]), b=(Masked(one), Target(one), None))


def test_batches_pass_through_on_the_cpu():
    batches = [nested(), nested()]
    prefetcher = Prefetcher(batches, "cpu")
    assert len(prefetcher) == 2
    assert list(map(id, prefetcher)) == list(map(id, batches))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_everything_nested_moves_and_keeps_its_type(device):
    original = nested()
    (batch,) = Prefetcher([original], device)
    tensors = batch["a"].left, batch["a"].right[0], batch["b"][0].tensor, batch["b"][1].boxes
    assert [tensor.device.type for tensor in tensors] == [device] * 4
    assert (type(batch), batch["a"].right[1], batch["b"][2]) == (OrderedDict, "text", None)
    assert original["b"][1].boxes.device.type == "cpu"


@needs_cuda
def test_a_slow_consumer_never_sees_a_later_batch():
    sums = []
    for batch in Prefetcher((Masked(torch.full((1 << 20,), number)) for number in range(30)), "cuda"):
        torch.cuda._sleep(10_000_000)
        sums.append(batch.tensor.sum())
    assert torch.stack(sums).tolist() == [number << 20 for number in range(30)]


@pytest.mark.parametrize("fails", [False, True])
def test_the_cuda_path_runs_one_ahead_and_loses_nothing(monkeypatch, fails):
    class Stream:
        def wait_stream(self, other):
            pass

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream())
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: torch.no_grad())
    events = []

    def source():
        for number in range(3):
            events.append(f"read {number}")
            yield number
        if fails:
            raise OSError("failed")

    try:
        for number in Prefetcher(source(), "cuda"):
            events.append(f"use {number}")
    except OSError:
        events.append("failed")
    assert events == ["read 0", "read 1", "use 0", "read 2", "use 1", "use 2", *["failed"] * fails]
