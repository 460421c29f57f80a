"""Tiny models of transformers with seeded random weights: a CLIP, a SigLIP and a classifier."""

import json

from shardmill.embed.text.references import REFERENCE_CAPTIONS

SIDE, TOKENS = 32, 16
WORDS = sorted({word for caption in REFERENCE_CAPTIONS for word in caption.split() if word.isalpha()})
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_PIXELS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"height": SIDE, "width": SIDE}}


def tiny_towers(folder, kind="siglip", seed=0):
    """Its tokenizer knows `WORDS`, and nothing else."""
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["<pad>", "<unk>", *WORDS, "<s>", "</s>"])}
    marks = {"bos_token_id": vocabulary["<s>"], "eos_token_id": vocabulary["</s>"], "pad_token_id": 0}
    pictures = {"num_patches": 16} if kind == "siglip2" else {"image_size": SIDE}
    config = transformers.CONFIG_MAPPING[kind](
        text_config=_TOWER | marks | {"vocab_size": len(vocabulary), "max_position_embeddings": TOKENS},
        vision_config=_TOWER | pictures | {"patch_size": 8},
        **({"projection_dim": 32} if kind == "clip" else {}),
    )
    _save(transformers.AutoModel, config, folder, seed)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>" if kind == "clip" else "$A </s>",
        special_tokens=[(mark, vocabulary[mark]) for mark in ("<s>", "</s>")],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>", "unk_token": "<unk>"}))
    return str(folder)


def tiny_classifier(folder, classes, seed=0, **settings):
    import transformers

    labels = dict(enumerate(classes))
    config = transformers.ViTConfig(**_TOWER, image_size=SIDE, patch_size=8, id2label=labels, **settings)
    config.initializer_range = 0.2
    _save(transformers.AutoModelForImageClassification, config, folder, seed)
    return str(folder)


def _save(auto_class, config, folder, seed):
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        auto_class.from_config(config).save_pretrained(folder)
    processor = _PIXELS | {"image_processor_type": "ViTImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
