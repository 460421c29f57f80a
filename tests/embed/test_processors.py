"""Folders that transformers saved, against its own processor and forward pass."""

import io
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from shardmill import embed
from shardmill.embed.models import files, hub
from shardmill.embed.models.networks import build_network
from shardmill.embed.preprocessing import prepare
from shardmill.samples.features import FeatureSpec
from support.pictures import encoded, picture

VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"patch_size": 8, "image_size": 32, "projection_dim": 12}
SIZES = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
PHOTOS = [encoded(picture(seed, (32, 32)), "PNG") for seed in range(3)]
OWN = {"image_mean": [0.1, 0.5, 0.7], "image_std": [0.5, 0.1, 0.9]}
PROCESSORS = {
    "stated": ("preprocessor_config.json", OWN),
    "nested": ("processor_config.json", OWN),
    "the class's defaults": ("preprocessor_config.json", {}),
    "not rescaled": ("processor_config.json", OWN | {"do_rescale": False}),
}


def save(folder, model_class, processor):
    torch.manual_seed(0)
    model = model_class(transformers.CLIPVisionConfig(**VIT)).eval()
    model.save_pretrained(folder)
    name, options = PROCESSORS[processor]
    options = options | SIZES | {"image_processor_type": "CLIPImageProcessor"}
    (folder / name).write_text(
        json.dumps({"image_processor": options} if name == files.PROCESSOR else options)
    )
    return model


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize(
    ("name", "output"),
    [("CLIPVisionModel", "pooler_output"), ("CLIPVisionModelWithProjection", "image_embeds")],
)
def test_vectors_are_the_librarys_own(tmp_path, name, output, processor):
    model = save(tmp_path, getattr(transformers, name), processor)
    pictures = [Image.open(io.BytesIO(data)) for data in PHOTOS]
    pixels = transformers.AutoImageProcessor.from_pretrained(tmp_path)(pictures, return_tensors="pt")
    spec = FeatureSpec(str(tmp_path), 32)
    network = build_network(files.locate(spec.model, files.current_revision(spec.model)), spec)
    found = network(torch.from_numpy(np.stack([prepare(data, spec) for data in PHOTOS])))
    torch.testing.assert_close(found, model(**pixels)[output].detach(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "processor", "kept"),
    [
        ("CLIPVisionModel", "stated", True),
        ("CLIPVisionModel", "nested", False),
        ("CLIPVisionModel", "the class's defaults", False),
        ("CLIPVisionModelWithProjection", "stated", False),
    ],
)
def test_only_vectors_that_were_right_are_reused(tmp_path, monkeypatch, name, processor, kept):
    """The first release knew a hub model by its name and its commit alone."""
    save(folder := tmp_path / "c0ffee", getattr(transformers, name), processor)

    def fetch(model, filename, revision):
        assert revision in (None, "c0ffee")
        return folder / filename if (folder / filename).exists() else None

    monkeypatch.setattr(hub, "fetch", fetch)
    monkeypatch.setattr(hub, "is_cached", lambda *_: True)
    revision = files.current_revision("lab/clip")
    assert (embed.model_identity("lab/clip") == "lab/clip", revision == "c0ffee") == (kept, kept)
    assert files.locate("lab/clip", revision).weights == (folder / "model.safetensors",)
