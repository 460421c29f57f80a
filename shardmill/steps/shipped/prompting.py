"""`shardmill.steps:prompts`: how well each image fits phrases that the user writes."""

from typing import Any

import numpy as np

import shardmill
from shardmill.errors import InputError


@shardmill.step
def prompts(
    batch: Any, /, model: shardmill.Model | None = None, best: str = "best_prompt", **phrases: str
) -> dict[str, Any]:
    """A column for each phrase. With several, the column `best` names the one that fits best."""
    if not phrases or not all(phrase.strip() for phrase in phrases.values()):
        raise InputError("give it phrases as options, such as {watermark: a stock photo with a watermark}.")
    texts = batch.text_vectors(list(phrases.values()), model)
    for phrase, vector in zip(phrases.values(), texts, strict=True):
        if np.isnan(vector).any():
            raise InputError(f"the model can't read {phrase!r}; write it in English, or name another model.")
    cosines = batch.vectors(model) @ texts.T
    names = list(phrases)
    columns = dict(zip(names, cosines.T, strict=True))
    return columns | ({best: [names[place] for place in cosines.argmax(1)]} if names[1:] else {})
