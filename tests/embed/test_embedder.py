import dataclasses
import io
import itertools
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shardmill import embed
from shardmill.cores import core_count
from shardmill.embed import ahead
from shardmill.samples.features import FeatureSpec
from support.embedding import IN_BLOCKS, cosines, embedder
from support.models import TINY_DIM

# int8 and fp32 run in ONNX Runtime, and bf16 in torch.
PRECISIONS = [IN_BLOCKS, "int8", "fp32", "bf16"]


@pytest.mark.parametrize("precision", PRECISIONS)
@given(order=st.lists(st.integers(0, 5), max_size=8))
def test_a_vector_depends_on_its_image_alone(tiny, photos, precision, order):
    model = embedder(tiny, 64, precision=precision)
    found = model.embed(photos[index] for index in order)
    assert found.dtype == np.float32
    assert found.shape == (len(order), TINY_DIM)
    np.testing.assert_array_equal(found, model.embed(photos[:6])[order])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_vectors_are_the_same_with_one_core_and_from_many_threads(tiny, photos, precision, monkeypatch):
    model = embedder(tiny, 64, precision=precision)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(model.embed, [photos] * 4))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert core_count() == 1
    np.testing.assert_array_equal(together, [model.embed(photos)] * 4)


def test_calls_at_once_share_one_thread_a_core(tiny):
    workers = set()

    def prepare(_):
        workers.add(threading.get_ident())
        return np.zeros((32, 32, 3), np.uint8)

    engine = embedder(tiny).engine
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: list(engine.rows(prepare, range(20))), range(8)))
    assert 1 <= len(workers) <= core_count()


def test_torch_keeps_its_threads_for_other_code(tiny, photos):
    import torch

    def threads_of_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    embedder(tiny, 64, precision="bf16").embed(photos)
    assert threads_of_a_new_thread() == torch.get_num_threads()


def test_an_image_that_does_not_decode_gives_nan_and_spares_the_rest(tiny, photos):
    done = []
    found = embedder(tiny).embed([photos[0], b"not a picture", b"", photos[1]], done.append)
    assert np.isnan(found[1:3]).all()
    np.testing.assert_array_equal(found[[0, 3]], embedder(tiny).embed(photos[:2]))
    assert sum(done) == 4


def test_images_are_read_only_a_little_ahead_and_progress_can_stop_the_work(tiny, photos):
    taken = itertools.count()

    def stop(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        embedder(tiny).embed((photos[0] for _ in taken), stop)
    assert next(taken) <= 5 * core_count() * embedder(tiny).engine.batch


def test_copies_stay_close_and_other_pictures_apart(tiny, photos):
    copies = []
    for data in photos:
        copies.append(io.BytesIO())
        Image.open(io.BytesIO(data)).resize((48, 48)).save(copies[-1], "JPEG")
    originals = embedder(tiny).embed(photos)
    assert cosines(originals, embedder(tiny).embed(copy.getvalue() for copy in copies)).min() > 0.97
    assert cosines(originals, np.roll(originals, 1, axis=0)).max() < 0.8


def test_a_model_loads_once_a_process_and_flip_shares_it(tiny):
    assert embedder(tiny).engine is embedder(tiny, flip=True).engine


SCRIPT = """
import sys
from shardmill import embed
from shardmill.samples.features import FeatureSpec

spec = FeatureSpec(sys.argv[1], 64)
embed.check_model(spec.model)
vectors = embed.load(spec, embed.resolve(spec, "cpu"), "cpu").embed([sys.stdin.buffer.read()])
print([vectors[0].tolist(), len({"torch", "timm", "transformers", "pydantic", "prefect"} & set(sys.modules))])
"""


def in_new_process(model, photo, **environment):
    command = [sys.executable, "-c", SCRIPT, model]
    done = subprocess.run(command, input=photo, capture_output=True, env=os.environ | environment, check=True)
    assert done.stderr == b""
    return json.loads(done.stdout)


def test_a_fresh_machine_quietly_gives_the_same_vectors_and_then_needs_no_torch(tiny, photos, tmp_path):
    expected = embedder(tiny, 64).embed(photos[:1])[0].tolist()
    machine = {"SHARDMILL_CACHE": str(tmp_path), "OMP_NUM_THREADS": "1"}
    assert in_new_process(tiny, photos[0], **machine)[0] == expected
    assert in_new_process(tiny, photos[0], **machine) == [expected, 0]


def test_resolved_is_plain_json(tiny):
    resolved = embed.resolve(FeatureSpec(tiny, 32), "cpu")
    assert embed.Resolved(**json.loads(json.dumps(dataclasses.asdict(resolved)))) == resolved
    assert resolved.revision == embed.model_identity(tiny)


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ({}, "--set embed.size=112"),
        ({"size": 112}, None),
        ({"size": 112, "precision": "fp32"}, "--set embed.precision=auto"),
        ({"preprocessing": "native", "grid": 14}, None),
    ],
)
def test_quicker_setting(options, setting):
    assert embed.quicker_setting(FeatureSpec("any/model", **options)) == setting


def test_a_first_run_prepares_its_model_in_another_process(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path))
    monkeypatch.setattr(ahead, "sys", SimpleNamespace(modules={}, executable=sys.executable))
    monkeypatch.setattr(ahead, "subprocess", processes := MagicMock())
    spec = FeatureSpec(tiny, 32)
    with ahead.preparing(spec, "cpu"):
        *_, module, argument = processes.Popen.call_args.args[0]
        assert module == ahead.__name__
        ahead.prepare(argument)
    monkeypatch.setattr(ahead, "load", load := MagicMock())
    with ahead.preparing(spec, "cpu"):
        assert processes.Popen.call_count == 1
    load.assert_called_once_with(spec, embed.resolve(spec, "cpu"), "cpu")
