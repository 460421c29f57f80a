"""Which GPUs are used, and what a user is told of the others."""

import pytest
import torch

from shardmill import embed
from shardmill.cores import gpu_problems, usable_gpus
from shardmill.embed import devices
from shardmill.embed.torch_engines import BatchEngine, Lane
from shardmill.errors import InputError
from shardmill.samples.features import FeatureSpec
from support.gpus import OLD_CARD, OLD_DRIVER, with_cards


def test_only_cards_that_run_a_kernel_are_used(monkeypatch):
    with_cards(monkeypatch, OLD_CARD, None, None)
    assert usable_gpus("auto") == usable_gpus("cuda") == ["cuda:1", "cuda:2"]
    assert devices.device_name("cuda") == "2 × Stand-in"
    (problem,) = gpu_problems("auto")
    assert "(CUDA error: no kernel image is available for execution on the device)" in problem
    assert (usable_gpus("cuda:2"), gpu_problems("cuda:2")) == (["cuda:2"], [])
    assert (usable_gpus("cpu"), gpu_problems("cpu")) == ([], [])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(OLD_DRIVER, "too old"), (AssertionError("Torch not compiled with CUDA enabled"), "not compiled")],
)
def test_a_gpu_that_torch_does_not_count_is_explained(monkeypatch, fault, reason):
    with_cards(monkeypatch, fault, counted=0)
    monkeypatch.setattr(devices, "has_mps", lambda: False)
    assert devices.pick_device("auto", "auto") == "cpu"
    with pytest.raises(InputError, match=f"device is 'cuda', but torch can't use .*{reason}"):
        embed.check_device("cuda")


def test_a_stored_precision_is_kept_only_where_it_is_fast(tiny, monkeypatch):
    with_cards(monkeypatch)
    spec = FeatureSpec(tiny, 32)
    here = embed.resolve(spec, "cpu")

    def precision_after(stored, spec=spec):
        return embed.resolve(spec, "cpu", embed.Resolved(here.revision, stored, here.dim)).precision

    assert precision_after("int8") == "int8"
    assert precision_after("fp16") == precision_after("fp32") == here.precision
    assert precision_after("fp16", FeatureSpec(tiny, 32, precision="fp16")) == "fp16"


@pytest.fixture(params=[True, False])
def allowed(request):
    modules = (torch.backends.cuda.matmul, torch.backends.cudnn)
    before = [module.allow_tf32 for module in modules]
    for module in modules:
        module.allow_tf32 = request.param
    yield request.param
    for module, value in zip(modules, before, strict=True):
        module.allow_tf32 = value


def test_fp32_is_never_tf32_and_leaves_the_settings_as_they_were(allowed):
    settings, seen = (torch.backends.cuda.matmul, torch.backends.cudnn.conv), set()
    before = [setting.fp32_precision for setting in settings]

    def network(pictures):
        seen.update(setting.fp32_precision for setting in settings)
        return pictures.float()

    engine = BatchEngine([Lane(network, "cpu", fp32=True) for _ in range(4)], 2)
    assert len(list(engine.rows(lambda _: torch.zeros(3, dtype=torch.uint8).numpy(), range(99)))) == 99
    assert seen == {"ieee"}
    assert [setting.fp32_precision for setting in settings] == before
    assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == allowed
