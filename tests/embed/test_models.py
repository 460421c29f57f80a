"""Each kind of model and preprocessing against a plain fp32 forward pass."""

import argparse
import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional
from torchvision import models, transforms

from shardmill import embed
from shardmill.embed.models.files import current_revision, locate
from shardmill.embed.models.networks import build_network
from shardmill.embed.preprocessing import prepare
from shardmill.errors import InputError
from shardmill.samples.features import FeatureSpec
from support.embedding import IN_BLOCKS, assert_same, cosines, embedder, tensors, whole
from support.models import TINY_DIM, tiny_model

HALVES = ((0.5, 0.5, 0.5), (0.25, 0.25, 0.25))
SMALL_VIT = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 8,
    "image_size": 64,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def plain_tiny(tiny):
    config = json.loads(Path(tiny, "config.json").read_text())
    model = timm.create_model(config["architecture"], num_classes=0, **config["model_args"])
    model.load_state_dict(load_file(Path(tiny, "model.safetensors")))
    return model.eval()


def through_torch(path, photos):
    """Without the export, which takes most of the time."""
    spec = FeatureSpec(str(path), 32)
    network = build_network(locate(spec.model, current_revision(spec.model)), spec)
    return network(torch.from_numpy(np.stack([prepare(data, spec) for data in photos]))).numpy()


def save_pretrained(model, folder):
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": HALVES[0], "image_std": HALVES[1]})
    )
    return model.eval()


def test_the_whole_picture_is_embedded(tiny, plain_tiny, photos):
    assert_same(embedder(tiny, precision="fp32").embed(photos), plain_tiny(whole(photos)))


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("preprocessing", ["crop_via", "whole_via"])
def test_icgan_features(tiny, plain_tiny, photos, preprocessing, flip):
    crop = [lambda picture: transforms.CenterCrop(min(picture.size))(picture)] * (preprocessing == "crop_via")
    pixels = functional.interpolate(tensors(photos, *crop, transforms.Resize((16, 16))), 40, mode="bicubic")
    found = embedder(tiny, 40, preprocessing=preprocessing, via=16, flip=flip).embed(photos)
    assert_same(found, plain_tiny(pixels.flip(3) if flip else pixels))


def test_grid_features_of_pictures_at_their_own_size(tiny, plain_tiny, photos):
    found = embedder(tiny, preprocessing="native", grid=3).embed(photos)
    for row, data in zip(found, photos, strict=True):
        features = plain_tiny.forward_features(tensors([data]))[0]
        assert_same(row[:TINY_DIM], features.mean((1, 2)))
        cells = functional.adaptive_avg_pool2d(features, 3).permute(1, 2, 0)
        assert_same(row[TINY_DIM:].reshape(3, 3, TINY_DIM), cells)


def test_a_model_that_does_not_export_stays_on_torch(tmp_path, photos, monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("unsupported operator")

    monkeypatch.setattr(torch.onnx, "export", refuse)
    model = tiny_model(tmp_path, seed=1)
    found = embedder(model)
    assert not found.resolved.precision.startswith("int8")
    for loaded in (found, embedder(model, precision="fp32")):
        (note,) = loaded.notes
        assert "could not be exported to ONNX (unsupported operator)" in note
    assert cosines(found.embed(photos), through_torch(model, photos)).min() > 0.98
    with pytest.raises(InputError, match="has no int8 form"):
        embedder(model, precision="int8")


def test_an_export_that_fails_prints_nothing(tmp_path, photos, capfd):
    config = transformers.Dinov2WithRegistersConfig(**SMALL_VIT)  # it resizes with antialiasing
    save_pretrained(transformers.Dinov2WithRegistersModel(config), tmp_path)
    capfd.readouterr()
    found = embedder(tmp_path)
    assert not found.resolved.precision.startswith("int8") and "bicubic" in found.notes[0]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("int8", [IN_BLOCKS, "int8"])
def test_dinov2_in_fp32_and_int8_with_its_own_normalisation(tmp_path, photos, int8):
    config = transformers.Dinov2Config(**SMALL_VIT, initializer_range=0.1, layerscale_value=0.7)
    model = transformers.Dinov2Model(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    expected = save_pretrained(model, tmp_path)(whole(photos, normalisation=HALVES)).pooler_output
    assert_same(embedder(tmp_path, precision="fp32").embed(photos), expected)
    assert not embedder(tmp_path).notes
    rounded = embedder(tmp_path, precision=int8).embed(photos)
    assert 0.999 < cosines(rounded, expected.detach().numpy()).mean() < 1 - 1e-6


def transformers_vit(folder):
    save_pretrained(transformers.Dinov2Model(transformers.Dinov2Config(**SMALL_VIT)), folder)


def timm_vit(folder, **options):
    options |= {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    torch.save(timm.create_model("vit_tiny_patch16_224", **options).state_dict(), folder / "model.pth")
    config = {"architecture": "vit_tiny_patch16_224", "model_args": options}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("save", [transformers_vit, timm_vit, functools.partial(timm_vit, qkv_bias=False)])
def test_the_export_fuses_attention_and_ends_on_one_token(tmp_path, photos, save):
    from shardmill.embed.onnx.export import export
    from shardmill.embed.onnx.graph import Graph
    from shardmill.embed.onnx.sessions import Session

    save(tmp_path)
    spec = FeatureSpec(str(tmp_path), 32)
    pixels = prepare(photos[0], spec)
    graph = Graph(export(build_network(locate(spec.model, current_revision(spec.model)), spec), pixels))
    attended = [node.output[0] for node in graph.nodes if node.op_type == "MultiHeadAttention"]
    assert [values.shape[1] for values in Session(graph.serialize(attended)).outputs(pixels[None])] == [17, 1]


def test_a_classifier_gives_its_class_token_and_not_a_random_pooler(tmp_path, photos):
    config = transformers.ViTConfig(**SMALL_VIT, intermediate_size=64)
    model = save_pretrained(transformers.ViTForImageClassification(config), tmp_path)
    expected = model.vit(whole(photos, normalisation=HALVES), interpolate_pos_encoding=True).last_hidden_state
    assert_same(through_torch(tmp_path, photos), expected[:, 0])


def test_clip_gives_its_image_embedding(tmp_path, photos):
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=SMALL_VIT, projection_dim=16)
    model = save_pretrained(transformers.CLIPModel(config), tmp_path)
    pooled = model.vision_model(
        whole(photos, normalisation=HALVES), interpolate_pos_encoding=True
    ).pooler_output
    assert_same(through_torch(tmp_path, photos), model.visual_projection(pooled))


def test_weights_in_several_shards(tmp_path, photos):
    model = transformers.Dinov2Model(transformers.Dinov2Config(**SMALL_VIT)).eval()
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same(through_torch(tmp_path, photos), model(whole(photos)).pooler_output)


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def zeroed(weights):
    return {name: torch.zeros_like(value) for name, value in weights.items()}


CHECKPOINTS = {
    "torchvision": lambda weights: weights,
    "swav": lambda weights: prefixed("module.", weights | {"projection_head.0.weight": torch.ones(2, 2)}),
    "icgan": lambda weights: {"epoch": 3, "state_dict_best": {"feat_model": prefixed("module.", weights)}},
    "dino": lambda weights: {
        "student": prefixed("module.backbone.", zeroed(weights)),
        "teacher": prefixed("backbone.", weights),
        "args": argparse.Namespace(arch="resnet50"),
    },
}


@pytest.mark.parametrize(
    ("layout", "block", "shape"),
    [
        ("torchvision", models.resnet.BasicBlock, {}),
        ("swav", models.resnet.Bottleneck, {}),
        ("icgan", models.resnet.Bottleneck, {"width_per_group": 8}),
        ("dino", models.resnet.Bottleneck, {"groups": 4, "width_per_group": 4}),
    ],
)
def test_a_resnet_is_recognised_from_its_checkpoint(tmp_path, photos, layout, block, shape):
    model = models.ResNet(block, [1, 2, 1, 1], num_classes=3, **shape).eval()
    torch.save(CHECKPOINTS[layout](model.state_dict()), tmp_path / "checkpoint.pth.tar")
    (tmp_path / "config.json").write_text('{"learning_rate": 0.1}')
    model.fc = torch.nn.Identity()
    assert_same(through_torch(tmp_path / "checkpoint.pth.tar", photos[:2]), model(whole(photos[:2])))


def test_a_vit_is_recognised_from_its_checkpoint(tmp_path, photos):
    model = timm.create_model("vit_tiny_patch16_224", depth=2, img_size=32, num_classes=5).eval()
    save_file(model.state_dict(), tmp_path / "vit.safetensors")
    expected = model.forward_features(whole(photos))[:, 0]
    assert_same(through_torch(tmp_path / "vit.safetensors", photos), expected)


def test_another_architecture_is_named_by_a_config_beside_the_file(tmp_path, photos):
    model = timm.create_model("mobilenetv3_small_050").eval()
    torch.save(prefixed("module.", model.state_dict()), tmp_path / "net.pt")
    with pytest.raises(InputError, match=r"net\.pt.*put a config\.json beside it"):
        through_torch(tmp_path / "net.pt", photos)
    config = {"architecture": "mobilenetv3_small_050", "mean": HALVES[0], "std": HALVES[1]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = model.forward_head(
        model.forward_features(whole(photos, normalisation=HALVES)), pre_logits=True
    )
    assert_same(through_torch(tmp_path / "net.pt", photos), expected)


@pytest.mark.parametrize("change", [{"layer1.0.se.fc1.weight": torch.ones(1)}, {"bn1.weight": torch.ones(3)}])
def test_weights_that_do_not_fit_are_refused_rather_than_half_loaded(tiny, tmp_path, change):
    shutil.copy(Path(tiny, "config.json"), tmp_path)
    save_file(load_file(Path(tiny, "model.safetensors")) | change, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"don't fit the architecture .first at {next(iter(change))}"):
        embedder(tmp_path)


def test_a_whole_pickled_model_is_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"model\.pt is damaged or holds more than plain weights"):
        embedder(tmp_path / "model.pt")


def test_a_cut_off_weights_file_is_refused(tiny, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(Path(tiny, "model.safetensors").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"cut\.safetensors is damaged"):
        embedder(tmp_path / "cut.safetensors")


@pytest.mark.parametrize(("options", "reason"), [({"size": 4}, "of 4 px"), ({"grid": 2}, "convolutional")])
def test_a_spec_that_the_model_cannot_meet_is_refused(tmp_path, options, reason):
    save_pretrained(transformers.Dinov2Model(transformers.Dinov2Config(**SMALL_VIT)), tmp_path)
    with pytest.raises(InputError, match=reason):
        embedder(tmp_path, **options)


def test_code_that_comes_with_a_model_is_not_run(tiny, tmp_path):
    shutil.copy(Path(tiny, "model.safetensors"), tmp_path)
    config = {"model_type": "homemade", "num_channels": 3, "auto_map": {"AutoModel": "net.Net"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="code that comes with a model is never run"):
        embedder(tmp_path)


def test_weights_that_changed_since_they_were_resolved_are_refused(tiny, tmp_path):
    spec = FeatureSpec(tiny_model(tmp_path, seed=2), 32)
    with pytest.raises(InputError, match="changed while it was in use"):
        embed.load(spec, embed.Resolved("0" * 64, "fp32", TINY_DIM), "cpu")
