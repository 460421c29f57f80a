"""Karpathy's caption JSON: images with a split and tokenised sentences."""

import re
from typing import Any

from shardmill.errors import InputError
from shardmill.recipe.sources import KarpathySource
from shardmill.sources.files.entries import Entry
from shardmill.sources.files.opener import Opener
from shardmill.sources.readers.annotation_files import Oddities, annotation_file, samples_table, with_images
from shardmill.sources.result import Found
from shardmill.sources.tables.values import as_text, parse_json, whole_number


def parse_karpathy(data: bytes, name: str) -> list[dict[str, Any]]:
    """The file's `images`, each an object."""
    document = parse_json(data, name)
    images = document.get("images") if isinstance(document, dict) else None
    if not isinstance(images, list) or not all(isinstance(image, dict) for image in images):
        raise InputError(
            f"{name} is not in Karpathy's format: it has no list of images; name the caption file."
        )
    if images and not any("sentences" in image for image in images):
        raise InputError(
            f"{name} is not in Karpathy's format: no image has sentences; for COCO's, use kind: coco."
        )
    return images


def list_karpathy(source: KarpathySource, opener: Opener) -> Found:
    tree = opener.root(source.uri, source.sha256)
    entry = annotation_file(source.annotations, opener)
    found = opener.remember(["karpathy", entry.stamp], lambda _: _read(entry))
    found.samples = with_images(found.samples, tree)
    return found


def _read(entry: Entry) -> Found:
    oddities = Oddities()
    records = [_sample(image, entry.source, oddities) for image in parse_karpathy(entry.read(), entry.source)]
    return Found(samples_table(records), notes=oddities.notes())


def _sample(image: dict[str, Any], name: str, oddities: Oddities) -> dict[str, Any]:
    folder, file = ((as_text(image.get(field)) or "").strip() for field in ("filepath", "filename"))
    key = f"{folder}/{file}" if folder else file
    sentences = image.get("sentences") or []
    pairs = list(map(_sentence, sentences if isinstance(sentences, list) else [sentences]))
    if None in pairs:
        oddities.add("Images with a sentence that was left out because it has no words", f"{key} in {name}")
    elif not pairs:
        oddities.add("Images without a caption", f"{key} in {name}")
    return {
        "key": key,
        "split": as_text(image.get("split")),
        "source_id": whole_number(image.get("imgid") if image.get("cocoid") is None else image["cocoid"]),
        "captions": [pair[0] for pair in pairs if pair],
        "tokens": [pair[1] for pair in pairs if pair],
        "reason": None if file else "the image has no filename",
    }


def _sentence(sentence: object) -> tuple[str, list[str]] | None:
    """Its text and its tokens. Where one of them is left out, it comes from the other."""
    fields = sentence if isinstance(sentence, dict) else {"raw": sentence}
    raw, given = (as_text(fields.get("raw")) or "").strip(), fields.get("tokens")
    tokens = (
        [as_text(token) or "" for token in given]
        if isinstance(given, list)
        else re.findall(r"\w+", raw.lower())
    )
    return (raw or " ".join(tokens), tokens) if tokens else None
