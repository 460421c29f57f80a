import io
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from shardmill import embed
from shardmill.embed import devices, engine_factory, engines, precision
from shardmill.embed.machine_cache import cached
from shardmill.embed.onnx.int8_weights import quantize_weights
from shardmill.errors import InputError
from shardmill.samples.features import FeatureSpec
from support.embedding import IN_BLOCKS, cosines, embedder
from support.gpus import with_cards


@pytest.mark.parametrize("name", [IN_BLOCKS, "int8", "bf16", "fp16"])
def test_reduced_precisions_round_and_stay_close(tiny, photos, name):
    found, exact = (embedder(tiny, 64, precision=each).embed(photos) for each in (name, "fp32"))
    assert not np.array_equal(found, exact)
    assert cosines(found, exact).mean() > 0.99


@pytest.mark.parametrize(
    ("flags", "faults", "expected"),
    [
        ({"avx512bf16"}, {}, "int8"),
        ({"avx512bf16"}, {"int8": -1}, "bf16"),
        ({"bf16"}, {"int8": None}, "bf16"),
        ({"amx-bf16"}, {"int8": -1, "bf16": np.inf}, "fp32"),
        ({"avx2"}, {"int8": -1}, "fp32"),
        ({"avx2", "fma"}, {}, "int8-blocks"),
        ({"avx2", "fma"}, {"int8-blocks": None}, "int8"),
        ({"avx2", "fma", "avx512vnni"}, {}, "int8-blocks"),
        ({"avx2", "fma", "avx512bf16"}, {"int8-blocks": -1, "int8": -1}, "bf16"),
    ],
)
def test_auto_takes_the_first_faithful_precision_that_the_cpu_has(
    tiny, tmp_path, monkeypatch, flags, faults, expected
):
    def open_engine(model, name, device):
        fault = faults.get(name, 1)
        return fault and engines.CoreEngine(lambda pixels: np.array([[1, 1, fault]]))

    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path))
    monkeypatch.setattr(devices, "cpu_flags", lambda: flags)
    monkeypatch.setattr(engine_factory.Model, "open", open_engine)
    monkeypatch.setattr(precision, "shared_engine", open_engine)
    assert embed.resolve(FeatureSpec(tiny, 32), "cpu").precision == expected


def test_a_device_runs_the_precisions_that_it_has_hardware_for(monkeypatch):
    monkeypatch.setattr(devices, "cpu_flags", set)
    monkeypatch.setattr(devices, "has_mps", lambda: True)
    with_cards(monkeypatch)

    def runnable(device):
        names = ("fp32", "bf16", "fp16", "int8", "int8-blocks")
        return {name for name in names if embed.can_run(embed.Resolved("r", name, 1), device)}

    assert runnable("cpu") == {"fp32", "int8"}
    assert runnable("mps") == {"fp32", "fp16"}
    assert runnable("auto") == {"fp32", "fp16", "int8"}


@given(
    arrays(
        np.float32,
        st.tuples(st.integers(1, 3), st.integers(1, 8), st.sampled_from([1, 3])),
        elements=st.floats(-8, 8, width=32),
    )
)
def test_adjacent_int8_weights_never_saturate_an_int16(weights):
    codes, scales = quantize_weights(weights)
    assert (np.abs(codes * scales[:, None, None] - weights) <= 0.501 * scales[:, None, None]).all()
    in_kernel_order = codes.transpose(0, 2, 1).reshape(len(codes), -1).astype(int)
    pairs = np.pad(in_kernel_order, ((0, 0), (0, in_kernel_order.shape[1] % 2))).reshape(-1, 2)
    assert 255 * max(pairs.clip(min=0).sum(1).max(), -pairs.clip(max=0).sum(1).min()) < 2**15


def test_the_cache_builds_once_and_again_after_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path))
    builds = []

    def get(_=None):
        return cached("bin", ["key"], lambda: builds.append(1) or b"graph")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(get, range(4))) == {b"graph"}
    assert len(builds) == 1
    (entry,) = tmp_path.rglob("*.bin")
    for damaged in (entry.read_bytes()[:-1], b""):
        entry.write_bytes(damaged)
        assert [get(), get()] == [b"graph"] * 2
    assert len(builds) == 3


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "file"))
    assert cached("bin", ["key"], lambda: b"graph") == b"graph"


@pytest.fixture(scope="module")
def real_pictures(data_dir):
    with tarfile.open(data_dir / "cifar10/test.tar.gz") as archive:
        members = [member for member in archive if member.isfile()][::1000]
        thumbnails = [archive.extractfile(member).read() for member in members]
    on_white = []
    for data in thumbnails:
        canvas = Image.new("RGB", (64, 64), "white")
        canvas.paste(Image.open(io.BytesIO(data)), (16, 16))
        canvas.save(file := io.BytesIO(), "PNG")
        on_white.append(file.getvalue())
    return {
        "flowers": [path.read_bytes() for path in sorted(data_dir.glob("flowers/*/*.jpg"))[::75]],
        "coco": [path.read_bytes() for path in sorted(data_dir.glob("coco/*/*.jpg"))[::10]],
        "cifar": thumbnails,
        "on white": on_white,
    }


@pytest.mark.parametrize("model", ["facebook/dinov2-small", "timm/resnet50.a1_in1k"])
def test_auto_is_int8_and_keeps_its_promise_on_real_pictures(model, real_pictures):
    try:
        fast, exact = embedder(model, 112), embedder(model, 112, precision="fp32")
    except InputError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(f"needs {model} from the hub")
    assert fast.resolved.precision.startswith("int8")
    means = {
        name: cosines(fast.embed(each), exact.embed(each)).mean() for name, each in real_pictures.items()
    }
    assert min(means.values()) >= 0.99, means
