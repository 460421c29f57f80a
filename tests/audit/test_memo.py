"""A night's audit measures only what is new, and finds what a fresh one does."""

import hashlib
from dataclasses import replace

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from shardmill.audit import Memo, audit
from shardmill.audit.alignment import agreement
from shardmill.images.thumbnails import GRAY_SIDE
from shardmill.recipe.audit import Audit
from shardmill.store.tables import from_parquet, to_parquet
from support.curation import pictured
from support.pictures import picture

SCENES = [picture(number, (96, 72)) for number in range(40)]
COPIES = [ImageOps.mirror(SCENES[0]), SCENES[1].crop((6, 4, 96, 72)), ImageOps.expand(SCENES[2], (0, 12))]


def test_an_agreement_has_the_same_bits_in_any_batch():
    first, second = (
        np.stack([np.asarray(one.convert("L").resize((GRAY_SIDE, GRAY_SIDE))) for one in side])
        for side in (SCENES, [*COPIES, *(one.crop((3, 2, 96, 72)) for one in SCENES[3:30]), *SCENES[:10]])
    )
    whole = agreement(first, second)
    assert whole["correlation"].min() < 0.5 < 0.9 < whole["correlation"].max()
    for size in (1, 2, 7):
        parts = [agreement(first[at : at + size], second[at : at + size]) for at in range(0, 40, size)]
        assert np.concatenate(parts).tobytes() == whole.tobytes()


def audited(pictures, earlier=None, white_level=None):
    """The findings, the memo, and how many thumbnails were read."""
    samples, evidence = pictured(pictures)
    images = {"sha256": [hashlib.sha256(one.tobytes()).hexdigest() for one in pictures]}
    for name, level in (("black_level", None), ("white_level", white_level)):
        images[name] = pa.array([level] * len(pictures), pa.float64())
    memo, read = Memo(pa.table(images), earlier), []
    counting = replace(evidence, memo=memo, grays=lambda rows: read.extend(rows) or evidence.grays(rows))
    return audit(samples, counting, Audit()), from_parquet(to_parquet(memo.table())), len(read)


def test_a_night_reads_few_thumbnails_and_finds_what_a_fresh_audit_does():
    page = Image.new("RGB", (96, 72), "white")
    _, memo, _ = audited([*SCENES, *COPIES[:2], page])
    tonight = [COPIES[2], *SCENES[:20], *SCENES[21:], *COPIES[:2], page]

    (fresh, fresh_memo, every), (findings, memo_now, read) = audited(tonight), audited(tonight, memo)

    assert (findings, memo_now) == (fresh, fresh_memo) and any(fresh.samples["flags"].to_pylist())
    assert 0 < read < 0.7 * every
    # Other levels make other thumbnails of the same files.
    assert audited(tonight, memo, white_level=4095)[2] == every
