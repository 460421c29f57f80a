"""The GPU engine. Its logic runs on CPU tensors, and on a real GPU where there is one."""

import functools

import numpy as np
import pytest
import torch

from shardmill import embed
from shardmill.embed import devices
from shardmill.embed.models.files import current_revision, locate
from shardmill.embed.models.networks import build_network
from shardmill.embed.preprocessing import prepare
from shardmill.embed.torch_engines import BatchEngine, Lane
from shardmill.errors import ShardmillError
from shardmill.samples.features import FeatureSpec
from support.embedding import cosines, embedder


class SmallDevice:
    """A network on a device with room for `room` pictures."""

    def __init__(self, model, room, failure=torch.OutOfMemoryError("CUDA out of memory.")):  # noqa: B008
        self.spec = FeatureSpec(model, 32)
        self.network = build_network(locate(model, current_revision(model)), self.spec)
        self.room, self.failure, self.batches = room, failure, []

    def __call__(self, pictures):
        if len(pictures) > self.room:
            raise self.failure
        self.batches.append(len(pictures))
        return self.network(pictures)

    def rows(self, images, batch, lanes=2):
        engine = BatchEngine([Lane(self, "cpu") for _ in range(lanes)], batch)
        return list(engine.rows(functools.partial(prepare, spec=self.spec), images))


def test_batches_have_one_shape_and_rows_keep_their_order(tiny, photos):
    device = SmallDevice(tiny, room=8)
    rows = device.rows([*photos[:3], *[b"broken"] * 7, *photos[3:]], batch=5, lanes=4)
    assert set(device.batches) == {5}
    assert [row is None for row in rows] == [False] * 3 + [True] * 7 + [False] * 9
    expected = embedder(tiny, precision="fp32").embed(photos)
    np.testing.assert_allclose(rows[:3] + rows[10:], expected, atol=1e-4)


@pytest.mark.parametrize(
    "failure", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("MPS backend out of memory")]
)
def test_the_batch_shrinks_after_running_out_of_memory(tiny, photos, failure):
    device = SmallDevice(tiny, 3, failure)
    rows = device.rows(photos * 3, batch=16)
    assert set(device.batches) == {2}
    np.testing.assert_allclose(rows, embedder(tiny, precision="fp32").embed(photos * 3), atol=1e-4)


def test_no_room_for_one_picture_and_other_faults_end_the_work(tiny, photos):
    with pytest.raises(ShardmillError, match="too little free memory for one picture"):
        SmallDevice(tiny, 0).rows(photos, batch=4)
    with pytest.raises(RuntimeError, match="device-side assert"):
        SmallDevice(tiny, 0, RuntimeError("device-side assert")).rows(photos, batch=4)


@pytest.mark.skipif(not (devices.usable_gpus("auto") or devices.has_mps()), reason="needs a GPU")
def test_a_gpu_gives_fp16_vectors_that_ignore_their_batch(tiny, photos):
    spec = FeatureSpec(tiny, 32)
    model = embed.load(spec, embed.resolve(spec, "auto"), "auto")
    found = model.embed(photos * 30)
    assert model.resolved.precision == "fp16"
    assert cosines(found[:12], embedder(tiny, precision="fp32").embed(photos)).mean() > 0.99
    np.testing.assert_array_equal(found, np.tile(model.embed(photos), (30, 1)))
