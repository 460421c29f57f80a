import numpy as np
import pytest
from PIL import Image, ImageDraw

from shardmill.audit import audit
from shardmill.images import decode
from shardmill.recipe.audit import Audit
from support.copies import PHOTO, STRANGERS, audited, reencoded, shot, statuses, watermarked
from support.curation import pictured

SCENE = Image.fromarray(
    (0.8 * np.asarray(PHOTO) + np.random.default_rng(0).uniform(0, 30, (120, 160, 1))).astype(np.uint8)
)
SHOTS = [shot(SCENE, seed) for seed in range(8)]
DROP = {"lookalikes": "drop"}


def frame(step):
    image = PHOTO.copy()
    ImageDraw.Draw(image).ellipse((10 + 9 * step, 60, 15 + 9 * step, 66), "black")
    return image


@pytest.mark.parametrize("series", [SHOTS, list(map(frame, range(8)))], ids=["shots", "frames"])
def test_a_series_stays_until_drop_thins_it(series):
    rows = audited(series)
    assert [(row["status"], row["flags"]) for row in rows] == [("kept", ["lookalike"])] * 8
    rows = audited(series, DROP)
    (kept,) = (row["id"] for row in rows if row["status"] == "kept")
    assert {(row["status"], row["duplicate_of"]) for row in rows if row["id"] != kept} == {
        ("lookalike", kept)
    }


def test_a_copy_of_one_shot_of_a_series_goes():
    *shots, copy = audited([*SHOTS, reencoded(decode(SHOTS[3]), 80)], like=[*range(8), 3])
    assert set(statuses(shots)) == {"kept"}
    assert (copy["status"], copy["duplicate_of"]) == ("duplicate", shots[3]["id"])


def test_drop_removes_what_resembles_an_evaluation_image_and_the_note_counts_it():
    splits = ["train"] * 5 + ["test"] * 3 + ["train"]
    found = audit(*pictured([*SHOTS, STRANGERS[0]], split=splits), Audit())
    assert set(found.samples["status"].to_pylist()) == {"kept"}
    assert "5 in train resemble an evaluation image" in found.notes[0]
    assert "audit.lookalikes=drop would remove 5" in found.notes[0]
    rows = audited([*SHOTS, STRANGERS[0]], DROP, split=splits)
    assert statuses(rows) == ["lookalike"] * 5 + ["kept"] * 4
    assert {row["duplicate_of"] for row in rows[:5]} <= {row["id"] for row in rows[5:8]}


def test_drop_keeps_each_label_and_prefers_a_caption():
    pictures = [PHOTO, watermarked(PHOTO)]
    assert statuses(audited(pictures, DROP, label=["ok", "defect"])) == ["kept", "kept"]
    assert statuses(audited(pictures, DROP, captions=[None, ["blobs"]])) == ["lookalike", "kept"]


def test_lookalikes_are_ignored_with_duplicates_and_leaks_unless_asked_for():
    off = {"duplicates": "ignore", "leaks": "ignore"}
    assert not Audit(**off, labels="ignore", outliers="ignore").needs_features
    for options, flags in (
        (off, []),
        (off | {"lookalikes": "flag"}, ["lookalike"]),
        ({"lookalikes": "ignore"}, []),
    ):
        assert audited([PHOTO, watermarked(PHOTO)], options)[1]["flags"] == flags
