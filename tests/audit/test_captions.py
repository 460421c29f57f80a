"""The audit of captions, on vectors that are made up."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.audit import check_losses, count_losses
from shardmill.audit.captions import CaptionEvidence, audit_captions, check_misfits, wording
from shardmill.errors import InputError
from shardmill.samples.schema import COLUMNS, conform

DIM, REFERENCES = 128, 100


def subject(name):
    return np.random.default_rng(list(name.encode())).normal(size=DIM)


def audited(rows, *, drop=True, model=True, strength=0.55, vague=0.0, spared=(), **columns):
    """A row is a picture's subject and its captions. A caption is about the word before its first space.

    `a|b` has a window for each, and the model can't read one that is not ASCII. `strength` may have a
    number for each row, and `vague` is that of the subject `mood` in every picture.
    """
    count = len(rows)
    hashes, captions = list(map(str, range(count))), [own for _, own in rows]
    given = {"id": hashes, "sha256": hashes, "captions": pa.array(captions, pa.list_(pa.string()))}
    fixed = {"status": "kept", "split": "train", "source_name": "a", "flags": []}
    given |= {name: [value] * count for name, value in fixed.items()} | {"image": range(count)} | columns
    table = conform(pa.table(given), COLUMNS)
    texts = [f"reference{n}" for n in range(REFERENCES)] + sorted({t for own in captions for t in own or ()})
    windows = [text.split(" ")[0].split("|") if text.isascii() else [] for text in texts]
    pictures = np.array([subject(row[0]) for row in rows]) * np.reshape(strength, (-1, 1))
    pictures += [subject(f"#{n}") + vague * subject("mood") for n in range(count)]
    evidence = CaptionEvidence(
        pa.chunked_array([hashes]),
        pictures.__getitem__,
        pa.chunked_array([texts]),
        np.array(list(map(len, windows))),
        lambda numbers: np.array([subject(word) for n in numbers for word in windows[n]]),
        np.arange(REFERENCES),
    )
    droppable = (table["split"].to_numpy() == "train") & drop
    found = audit_captions(table, evidence if model else None, droppable, np.isin(range(count), spared))
    return found, found.samples.to_pylist(), table


def right(count, captions=1):
    return [(f"s{n}", [f"s{n} view {view}" for view in range(captions)]) for n in range(count)]


def having(rows, name, value):
    return [number for number, row in enumerate(rows) if row[name] == value]


@pytest.mark.parametrize(("drop", "status"), [(False, "kept"), (True, "miscaptioned")])
def test_swapped_captions_are_found_and_no_others(drop, status):
    given = right(100)
    given[:10] = [(given[n][0], given[(n + 1) % 10][1]) for n in range(10)]
    _, rows, _ = audited(given, drop=drop)
    assert having(rows, "flags", ["miscaptioned"]) == list(range(10))
    assert [row["caption_score"] > 0.5 for row in rows] == [True] * 10 + [False] * 90
    assert [row["status"] for row in rows] == [status] * 10 + ["kept"] * 90
    assert (rows[0]["reason"], rows[0]["captions"]) == ("Its caption does not fit its picture.", given[0][1])


def test_a_picture_with_a_good_caption_loses_only_its_bad_ones_and_their_tokens():
    given = right(30, 3)
    for row in (0, 1, 2):
        given[row][1][:2] = ["IMG_0042.JPG", f"s{row + 7} elsewhere"]
    tokens = [[caption.split() for caption in own] for _, own in given]
    found, rows, _ = audited(given, tokens=tokens, split=["train", "val"] + ["train"] * 28, spared=[2])

    first = rows[0]
    assert (first["status"], first["captions"]) == ("kept", ["s0 view 2"])
    assert first["tokens"] == [["s0", "view", "2"]]
    assert first["reason"] == "2 of its 3 captions are bad; one is a file's name or address; 2 dropped."
    assert [(bad["text"], bad["reason"]) for bad in first["bad_captions"]] == [
        ("IMG_0042.JPG", "It is a file's name or address."),
        ("s7 elsewhere", "It does not fit its picture."),
    ]
    assert first["caption_score"] == 1
    assert max(first["caption_scores"]) < 0.5
    assert [row["captions"] for row in rows[1:]] == [own for _, own in given[1:]]
    assert having(rows, "flags", ["miscaptioned"]) == [0, 1, 2]
    assert found.notes == ["2 bad captions were dropped from pictures that stay; bad_captions has them."]


@pytest.mark.parametrize("model", [True, False])
@pytest.mark.parametrize(
    "given",
    [
        [("rose", ["rose in a photo"])] * 60,
        [(f"s{n % 5}", [f"s{n % 5} land", f"s{n % 5} again {n % 3}"]) for n in range(100)],
        *map(right, (1, 2, 5)),
    ],
)
def test_captions_that_are_all_alike_and_tiny_sets_are_left_alone(given, model):
    _, rows, _ = audited(given, model=model)
    assert len(having(rows, "flags", [])) == len(given)


def test_a_stranger_among_captions_that_are_all_alike_is_found():
    _, rows, _ = audited([("car", ["rose in a photo"])] + [("rose", ["rose in a photo"])] * 40)
    assert having(rows, "status", "miscaptioned") == [0]


def test_a_model_that_cannot_tell_drops_nothing_and_says_so():
    found, rows, _ = audited(right(80), strength=0)
    assert len(having(rows, "status", "kept")) == 80
    assert "none was dropped for its fit" in found.notes[0]


def test_a_weak_model_drops_next_to_none_of_a_clean_set():
    _, rows, _ = audited(right(400), strength=0.22)
    assert len(having(rows, "status", "miscaptioned")) <= 2


@pytest.mark.parametrize(
    ("text", "model", "labels", "status", "flags"),
    [
        ("other great offers", True, None, "miscaptioned", ["miscaptioned"]),
        ("rose in a photo", True, None, "kept", []),
        ("rose in a photo", False, None, "kept", ["miscaptioned"]),
        ("rose in a photo", False, ["rose"] * 52, "kept", []),
        ("other great offers", False, list("abcd") * 13, "miscaptioned", ["miscaptioned"]),
        ("© 2020 Acme. All rights reserved", False, None, "miscaptioned", ["miscaptioned"]),
    ],
)
def test_a_text_under_many_pictures_goes_only_if_it_is_surely_boilerplate(text, model, labels, status, flags):
    _, rows, _ = audited([("rose", [text])] * 12 + right(40), model=model, label=labels or pa.nulls(52))
    assert [(row["status"], row["flags"]) for row in rows] == [(status, flags)] * 12 + [("kept", [])] * 40


def test_a_repeated_text_that_fits_its_pictures_weakly_is_only_flagged():
    given = [("rose", ["rose in a photo"])] * 15 + right(60)
    _, rows, _ = audited(given, strength=[0.16] * 15 + [0.55] * 60)
    assert having(rows, "flags", ["miscaptioned"]) == list(range(15))
    assert len(having(rows, "status", "kept")) == 75


def test_each_source_has_its_own_bar():
    given = right(330)
    given[:60] = [(given[n][0], given[n + 100][1]) for n in range(60)]
    found, rows, _ = audited(
        given, strength=[0.55] * 300 + [0.1] * 30, source_name=["web"] * 300 + ["scans"] * 30
    )
    dropped = having(rows, "status", "miscaptioned")
    assert sum(row < 60 for row in dropped) >= 55
    assert max(dropped) < 300
    assert found.notes[0].startswith("The captions of scans fit their pictures hardly better")


def test_the_vague_end_of_a_long_caption_does_not_excuse_it():
    given = [(f"s{n}", [f"s{n + 50 * (n < 20)}|mood and so on"]) for n in range(200)]
    dropped = having(audited(given, vague=0.22)[1], "status", "miscaptioned")
    assert sum(row < 20 for row in dropped) >= 15
    assert sum(row >= 20 for row in dropped) <= 2


def test_no_caption_a_long_one_and_another_script_all_stay():
    given = [("a", None), ("b", ["x|y|b is named last"]), ("c", ["一只狗"]), ("d", None), *right(20)]
    found, rows, _ = audited(given, split=["train"] * 3 + ["test"] + ["train"] * 20)
    assert len(having(rows, "status", "kept")) == len(given)
    assert [(row["flags"], row["reason"]) for row in rows[:4]] == [
        (["miscaptioned"], "Has no caption."),
        *[([], None)] * 3,
    ]
    assert having(rows, "caption_score", None) == [0, 2, 3]
    assert [note[:22] for note in found.notes] == ["1 captions stay withou", "2 samples have no capt"]


def test_the_backstop_stops_the_loss_of_most_pictures_or_most_captions():
    found, _, before = audited([(name, [f"z{name} x"]) for name, _ in right(70)] + right(100)[70:])
    with pytest.raises(InputError, match=r"as wrongly captioned.*audit\.captions=flag"):
        check_losses(count_losses(before, found.samples), 0.5)
    found, _, _ = audited([(name, [*own, f"y{name} x", f"z{name} x"]) for name, own in right(40)])
    with pytest.raises(InputError, match=r"of 120 captions.*audit\.captions=flag"):
        check_misfits(*found.misfits, 0.5)


@pytest.mark.parametrize(
    ("check", "texts"),
    [
        (wording.are_empty, ["", " - ", "...", "N/A", "null", "\u200b", "[object Object]", "(none)"]),
        (
            wording.are_file_names,
            ["a_b.JPG", "my dog 2.png", "DSC01234", "IMG 2041 (1)", "https://a.example/b"],
        ),
        (
            wording.say_nothing,
            ["Image", "untitled-3", "Click to enlarge", "No description available.", "photo 12"],
        ),
    ],
)
def test_wording_alone_tells_these_from_real_captions(check, texts):
    real = [
        "7",
        "dog",
        "a photo of a rose",
        "picture frame",
        "Nan's garden",
        "猫",
        "🙂",
        "DSC alarm panel",
        "$",
    ]
    real += [
        "A dog on a sofa, from dog.jpg",
        "Photo 2020 of the year",
        "the product",
        "新款 NA 连衣裙",
        "Naß",
    ]
    assert check(pa.array(texts + real)).tolist() == [True] * len(texts) + [False] * len(real)


TEXTS = st.sampled_from(["s0 a", "s1 b", "s2|s0 c", "", "a.png", "é", "Untitled"])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.sampled_from(["s0", "s1"]), st.none() | st.lists(TEXTS, max_size=3)),
        min_size=1,
        max_size=6,
    )
)
def test_no_caption_vanishes_and_no_picture_that_stays_is_left_without_one(given):
    _, rows, _ = audited(given)
    for (_, before), row in zip(given, rows, strict=True):
        now, bad = row["captions"] or [], [each["text"] for each in row["bad_captions"] or ()]
        assert {*now, *bad} == set(before or ())
        assert bool(now) == bool(before)
        assert len(row["caption_scores"] or ()) == len(now)
        assert row["status"] == "kept" or bad == before
        assert all(0 <= score <= 1 for score in row["caption_scores"] or () if score is not None)
