import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.audit import apply_decisions, read_decisions
from shardmill.errors import InputError
from shardmill.samples.schema import published_table, with_columns
from shardmill.store import files
from shardmill.store.versions import Version
from shardmill.view.review import Review
from support.versions import labelled, sample_id, sample_table

CLASSES = ["cat", "dog", "eel", "=1+1", "'-a", 'é, "b"', "a;=b", "猫"]
SAMPLES = sample_table(
    [
        *labelled(36, size=(8, 8)),
        labelled(1)[0] | {"suggested_label": "cat"},
        labelled(1)[0] | {"suggested_label": "dog"},
        labelled(1)[0] | {"status": "failed"},
        labelled(1)[0] | {"status": "filtered", "split": "avoid"},
    ]
)
TABLE = published_table(SAMPLES)
VERSION = Version("/nowhere", {"name": "pets", "classes": CLASSES})
ID = [sample_id(number) for number in range(len(TABLE))]
THEIRS = {
    "plain": f"id,decision,label,reason\n{ID[0]},keep,,\n1.jpg,drop,,Blurred, and dark\n".encode(),
    "excel": 'Mine\r\n\r\nBy;Path;Decision\r\nZoé;0.jpg;KEEP\r\n"A\r\nB";1.jpg;drop\r\n'.encode("cp1252"),
    "utf-16": f"decision\tid\tlabel\r\nkeep\t{ID[0]}\t\r\ndrop\t1.jpg\t\r\n\t2.jpg\t\r\n".encode("utf-16"),
    "no label": f"\ufeffid,decision,reason\n{ID[0]},keep\n1.jpg,drop,Blurred, dark\nx.jpg,drop,\n".encode(),
}


def review(path):
    return Review(VERSION, TABLE, str(path))


def decide(reviewer, rows, decision, label=None):
    return reviewer.decide(np.array(rows), decision, label)


def applied(path):
    """What the next run makes of the file."""
    samples = apply_decisions(SAMPLES, read_decisions(str(path)), CLASSES).samples.to_pylist()
    return {
        row: one["label"] if one["decision"] == "relabel" else one["decision"]
        for row, one in enumerate(samples)
        if one["decision"]
    }


def naming(decisions, name="pets"):
    manifest = VERSION.manifest | {"name": name, "recipe": {"audit": {"decisions": decisions}}}
    return Review(replace(VERSION, manifest=json.loads(json.dumps(manifest, default=str))), TABLE)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "decisions.csv"


def test_the_next_run_reads_each_label_and_no_spreadsheet_runs_it(path):
    reviewer = review(path)
    assert reviewer.refresh()["decided"] == 0 and not path.exists()
    for row, label in enumerate(CLASSES):
        decide(reviewer, [row], "relabel", label)
    assert applied(path) == dict(enumerate(CLASSES))
    text = path.read_text("utf-8-sig")
    assert ",'=1+1," in text and ",''-a," in text and ',"a;=b",' in text
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("name", THEIRS)
def test_the_owners_bytes_stay_and_undo_brings_the_file_back(path, name):
    path.write_bytes(THEIRS[name])
    path.chmod(0o640)
    reviewer = review(path)
    first = decide(reviewer, [1, 5], "keep")["change"]
    assert path.read_bytes().startswith(THEIRS[name]) and path.stat().st_mode & 0o777 == 0o640
    assert applied(path) == {0: "keep", 1: "keep", 5: "keep"}
    second = decide(reviewer, [0, 1], "clear")["change"]
    assert applied(path) == {5: "keep"} and "1.jpg" in files.read_text(str(path))
    reviewer.undo(second)
    reviewer.undo(first)
    assert path.read_bytes() == THEIRS[name]


@pytest.mark.parametrize("name", THEIRS)
def test_a_relabel_adds_the_column_and_the_encoding_that_it_needs(path, name):
    path.write_bytes(THEIRS[name])
    before, reviewer = read_decisions(str(path)).lines, review(path)
    cleared = decide(reviewer, [0], "clear")["change"]
    decide(reviewer, [5], "relabel", "猫")
    reviewer.undo(cleared)
    assert applied(path) == {0: "keep", 1: "drop", 5: "猫"}
    assert read_decisions(str(path)).lines[:-1] == before
    assert name != "excel" or "Zoé;0.jpg;KEEP" in files.read_text(str(path))


STEPS = st.tuples(
    st.lists(st.integers(0, 3), min_size=1, unique=True),
    st.sampled_from([("keep",), ("drop",), ("clear",), ("relabel", "eel"), ("relabel", "=1+1")]),
)


@settings(max_examples=25)
@given(st.sampled_from(list(THEIRS)), st.lists(STEPS, max_size=4))
def test_any_steps_do_what_they_say_and_are_undone_in_turn(tmp_path_factory, name, steps):
    (path := tmp_path_factory.mktemp("steps") / "d.csv").write_bytes(THEIRS[name])
    reviewer, expected, earlier = review(path), applied(path), []
    for rows, step in steps:
        earlier.append((decide(reviewer, rows, *step)["change"], expected))
        expected = {
            row: to for row, to in (expected | dict.fromkeys(rows, step[-1])).items() if to != "clear"
        }
        assert applied(path) == expected
    for change, expected in reversed(earlier):
        if change:
            reviewer.undo(change)
        assert applied(path) == expected


def test_undo_spares_what_another_has_decided_since(path):
    ours, theirs = review(path), review(path)
    change = decide(ours, [0, 1], "drop")["change"]
    decide(theirs, [1, 2], "keep")
    assert ours.undo(change) == {"changed": 1, "skipped": 1, "row": 0}
    assert applied(path) == {1: "keep", 2: "keep"}


def race(uri, count):
    reviewers = [review(uri) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda row: decide(reviewers[row % 3], [row], "drop"), range(count)))
    assert applied(uri) == dict.fromkeys(range(count), "drop")


def test_writers_at_once_lose_nothing(path):
    race(path, 30)


def test_writers_at_once_lose_nothing_on_s3(bucket):
    race(f"{bucket}/review/decisions.csv", 6)
    assert naming(f"{bucket}/review/decisions.csv").destination.in_recipe


def test_what_no_decision_acts_on_is_left_out(path):
    reviewer = review(path)
    assert decide(reviewer, [0, 38, 39], "keep")["skipped"] == 2
    assert decide(reviewer, [1, 36, 37], "suggested")["skipped"] == 2
    assert applied(path) == {0: "keep", 37: "dog"}


@pytest.mark.parametrize("label", ["", " ", "cat, dog", "a\x07", "\ud800"])
def test_a_label_that_would_stop_the_next_run_is_refused(path, label):
    with pytest.raises(InputError, match="class"):
        decide(review(path), [0], "relabel", label)
    assert not path.exists()


def test_only_what_the_version_lacks_is_pending(path):
    reviewer = review(path)
    decide(reviewer, [0, 1], "drop")
    decide(reviewer, [2], "relabel", "dog")
    assert reviewer.refresh()["pending"] == 3
    table = published_table(apply_decisions(SAMPLES, read_decisions(str(path)), CLASSES).samples)
    reviewer = Review(VERSION, table, str(path))
    assert (reviewer.refresh()["decided"], reviewer.refresh()["pending"]) == (3, 0)
    decide(reviewer, [0], "clear")
    decide(reviewer, [2], "relabel", "cat")
    assert reviewer.refresh()["pending"] == 2


def test_a_path_names_the_sample_that_it_does_for_a_run(path):
    sources = ["/photos/old/0.jpg", "/photos/0.jpg", *TABLE["source"].to_pylist()[2:]]
    version = replace(VERSION, manifest=VERSION.manifest | {"recipe": {"sources": [{"uri": "/photos"}]}})
    path.write_text("path,decision\n0.jpg,drop\n")
    reviewer = Review(version, with_columns(TABLE, {"source": sources}), str(path))
    assert reviewer.refresh()["decided"] == 1 and list(reviewer.marks()) == [1]


def test_a_slip_in_the_recipes_file_stops_writing_until_it_is_mended(path):
    path.write_text(text := "id,decision\n0.jpg,kep\n")
    reviewer = naming(path)
    assert "line 2" in reviewer.refresh()["problem"]
    with pytest.raises(InputError, match="line 2"):
        decide(reviewer, [1], "drop")
    assert path.read_text() == text
    path.write_text("id,decision\n0.jpg,keep")
    decide(reviewer, [1], "drop")
    assert applied(path) == {0: "keep", 1: "drop"}


@pytest.mark.parametrize(
    "content", [None, "", "export PATH=/bin\n", "id,decision\n17,approved\n", "id,decision\nother.jpg,drop\n"]
)
def test_a_manifest_cannot_choose_another_file(path, content):
    if content is not None:
        path.write_text(content)
    reviewer = naming(path, name="a/../../b")
    decide(reviewer, [0], "drop")
    assert (path.read_text() if path.exists() else None) == content
    assert str(path) in reviewer.destination.note
    assert applied(path.with_name("a_.._.._b-decisions.csv")) == {0: "drop"}


@pytest.mark.parametrize("named", [None, 7, "relative.csv", "/", "/a\0b", "memory://d.csv"])
def test_without_a_usable_name_decisions_go_to_the_current_folder(path, named):
    destination = naming(named).destination
    assert (destination.uri, destination.in_recipe) == (str(path.with_name("pets-decisions.csv")), False)


def test_a_link_is_followed_only_to_a_decisions_file(path):
    (link := path.with_name("pets-decisions.csv")).symlink_to(path)
    with pytest.raises(InputError, match="not a decisions file"):
        decide(naming(None), [0], "drop")
    assert not path.exists()
    path.write_text("id,decision\n")
    decide(naming(None), [0], "drop")
    assert link.is_symlink() and applied(path) == {0: "drop"}


def test_a_new_file_starts_with_the_decisions_that_the_version_follows(path):
    path.write_text('path,decision,label,reason\n0.jpg,drop,,"=Dark, blurred"\n1.jpg,relabel,猫,\n2.jpg,keep')
    reviewed = apply_decisions(SAMPLES, read_decisions(str(path)), CLASSES).samples
    statuses, reasons = (reviewed[name].to_pylist() for name in ("status", "reason"))
    statuses[1], reasons[1] = "unselected", "Not needed for select.total of 9."
    table = published_table(with_columns(reviewed, {"status": statuses, "reason": reasons}))
    reviewer = Review(VERSION, table)
    assert (reviewer.refresh()["decided"], reviewer.refresh()["pending"]) == (3, 0)
    decide(reviewer, [3], "drop")
    new = reviewer.destination.uri
    assert applied(new) == {0: "drop", 1: "猫", 2: "keep", 3: "drop"}
    assert [line.reason for line in read_decisions(new).lines] == ["=Dark, blurred", None, None, None]


def test_a_run_says_how_to_start_a_file_that_is_missing(path):
    with pytest.raises(InputError, match=r"does not exist.*id,decision,label,reason"):
        read_decisions(str(path))
