"""Text towers, against transformers' own answers."""

from types import SimpleNamespace

import numpy as np
import pytest

from shardmill import embed
from shardmill.embed.models.files import current_revision
from shardmill.embed.text.encoding import embed_captions, embed_phrases, text_spec
from shardmill.embed.text.tokenizer import check_text_model, load_tokenizer, tokenizer_identity
from shardmill.errors import InputError
from shardmill.samples.features import FeatureSpec
from shardmill.samples.vectors import unit_rows
from shardmill.steps import prompts
from support.models import tiny_model
from support.pictures import encoded, picture
from support.towers import SIDE, TOKENS, WORDS, tiny_towers

CAPTIONS = ["A puppy in the snowy woods", "two old boats"]


def loaded(spec):
    return embed.load(spec, embed.resolve(spec, "cpu"), "cpu")


@pytest.mark.parametrize(("kind", "precision"), [("clip", "auto"), ("siglip", "auto"), ("siglip2", "fp32")])
def test_both_towers_give_the_vectors_of_transformers(tmp_path, kind, precision):
    import torch
    import transformers

    model, image = tiny_towers(tmp_path, kind), picture(0, (SIDE, SIDE))
    spec = FeatureSpec(model, SIDE, precision="fp32")
    texts = loaded(text_spec(FeatureSpec(model, precision=precision)))
    found = np.concatenate(list(embed_captions(texts, CAPTIONS)))

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    tokens = tokenizer(list(map(str.lower, CAPTIONS)), padding="max_length", max_length=TOKENS).input_ids
    pixels = {"pixel_values": torch.tensor(np.asarray(image) / 127.5 - 1).float().permute(2, 0, 1)[None]}
    if kind == "siglip2":
        pixels = transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=16)(
            image, return_tensors="pt"
        )
    with torch.inference_mode():
        expected = transformers.AutoModel.from_pretrained(model)(input_ids=torch.tensor(tokens), **pixels)
    assert np.vecdot(unit_rows(found), expected.text_embeds.numpy()).min() > 0.99
    assert np.vecdot(unit_rows(found)[::-1], expected.text_embeds.numpy()).max() < 0.99
    assert (texts.resolved.precision != "fp32") == (precision == "auto")
    assert not texts.notes
    vectors = unit_rows(loaded(spec).embed([encoded(image, "PNG")]))
    np.testing.assert_allclose(vectors, expected.image_embeds, atol=1e-4)


def test_a_long_text_is_covered_by_windows_and_a_foreign_one_is_not_read(tmp_path):
    tokenizer = load_tokenizer(tiny_towers(tmp_path, "clip"), "")
    tokens = tokenizer.encode(" ".join(WORDS[:40]))
    windows = np.array(tokenizer.windows(tokens))[:, 0].astype(int) @ [1, 256, 65536]
    assert windows.shape == (3, TOKENS)
    assert sorted(set(windows[:, 1:-1].flat)) == tokens
    assert (windows[:, [0, -1]] == [len(WORDS) + 2, len(WORDS) + 3]).all()
    texts = ["A puppy, 2020", "ein Hund auf dem Sofa", "一只狗", "puppy 一只狗", "12", ""]
    assert list(map(tokenizer.knows_language, texts)) == [True] + [False] * 5


def test_a_phrase_in_an_unknown_script_gets_no_vector_and_is_refused_as_a_prompt(tmp_path):
    spec = FeatureSpec(tiny_towers(tmp_path), SIDE, precision="fp32")
    resolved = embed.Resolved(current_revision(spec.model), "fp32", 32)
    batch = SimpleNamespace(text_vectors=lambda texts, model: embed_phrases(spec, resolved, "cpu", texts))
    vectors = batch.text_vectors(["a puppy", "a Dalmatian puppy", "一只狗"], None)
    assert np.isfinite(vectors).all(1).tolist() == [True, True, False]
    with pytest.raises(InputError, match="can't read '一只狗'"):
        prompts(batch, puppy="a puppy", dog="一只狗")


def test_a_model_without_a_text_tower_or_a_tokenizer_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="can't compare pictures with text: name a CLIP or a SigLIP"):
        check_text_model(tiny_model(tmp_path / "resnet"))
    model = tiny_towers(tmp_path / "siglip")
    before = tokenizer_identity(model, "")
    (tmp_path / "siglip/tokenizer.json").write_text("{")
    assert tokenizer_identity(model, "") != before
    with pytest.raises(InputError, match=r"The tokenizer of .* can't be loaded"):
        load_tokenizer(model, "")
    (tmp_path / "siglip/tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        check_text_model(model)
