"""Fixed captions that calibrate int8 for a text tower and judge its precision."""

import numpy as np

from shardmill.embed.models.files import current_revision
from shardmill.embed.text.references import REFERENCE_CAPTIONS
from shardmill.embed.text.tokenizer import load_tokenizer
from shardmill.samples.features import FeatureSpec


def probe_tokens(spec: FeatureSpec, count: int, seed: int) -> list[np.ndarray]:
    """Of one to three sentences."""
    tokenizer, rng = load_tokenizer(spec.model, current_revision(spec.model)), np.random.default_rng(seed)
    texts = [", ".join(rng.choice(REFERENCE_CAPTIONS, 1 + index % 3)) for index in range(count)]
    return [tokenizer.windows(tokenizer.encode(text))[0] for text in texts]
