import numpy as np
import pytest

from shardmill.audit import apply_decisions, read_decisions
from shardmill.errors import InputError
from shardmill.recipe.select import Select
from shardmill.select import select
from support.curation import table

CLEAN = "id,decision,label\r\naa,keep,\r\nbb,drop,\r\ncc,relabel,café\r\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "decisions.csv").write_bytes(text.encode(encoding))
        return read_decisions(str(tmp_path / "decisions.csv"))

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace(",", ";"), "cp1252"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        ("sep=,\nMy review\n\n" + CLEAN + ",,\n\n", "utf-8"),
        (
            CLEAN.replace("\r\n", "\r").replace("id,decision", " ID , Decision").replace("keep", "Keep "),
            "utf-8",
        ),
        (
            "label,note,id,decision\n,,aa,drop\ncafé,,cc,relabel\nx,,aa,keep\n,,bb,drop\n,unsure,dd,\n",
            "utf-8",
        ),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, text, encoding):
    assert {line.sample: (line.decision, line.label) for line in read(text, encoding).lines} == {
        "aa": ("keep", None),
        "bb": ("drop", None),
        "cc": ("relabel", "café"),
    }


def test_only_a_formula_guard_loses_its_apostrophe(read):
    found = read("id,decision,label\na,relabel,'=1+1\nb,relabel,'tis\nc,relabel,''-\nd,relabel,' @\n")
    assert [line.label for line in found.lines] == ["=1+1", "'tis", "'-", " @"]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("id,decision\naa,keep\nbb,maybe\n", "line 3: the decision is 'maybe'"),
        ("id,decision\naa,relabel\n", "line 2: relabel needs"),
        ("id,decision\n,drop\n", "line 2: the id is empty"),
        ("aa,keep\n", "has no header"),
        ("", "has no header"),
    ],
)
def test_a_bad_file_is_refused_by_line(read, text, says):
    with pytest.raises(InputError, match=says):
        read(text)


def audited():
    return table(
        4,
        id=["aa", "bb", "cc", "dd"],
        source=["/data/tea/1.jpg", "/data/tea/2.jpg", "/data/cafe\u0301/1.jpg", "https://host/4.jpg"],
        key=["tea/1.jpg", "tea/2.jpg", "cafe\u0301/1.jpg", "https://host/4.jpg"],
        status=["duplicate", "kept", "mislabeled", "failed"],
        flags=[["duplicate"], [], ["mislabeled", "outlier"], []],
        label_score=[0.1, 0.1, 0.9, None],
        suggested_confidence=[0.5, 0.5, 0.75, None],
        label=["tea"] * 4,
        labels=[None, None, ["tea"], None],
    )


def test_decisions_overrule_the_audit_and_name_what_they_cannot_change(read):
    found, notes, _ = apply_decisions(audited(), read(CLEAN + "dd,keep,\nzz,drop,\n"), ["café", "tea"])
    assert found["decision"].to_pylist() == ["keep", "drop", "relabel", None]
    assert found["status"].to_pylist() == ["kept", "filtered", "kept", "failed"]
    assert found["label"].to_pylist() == ["tea", "tea", "café", "tea"]
    assert found["labels"].to_pylist() == [None, None, ["café"], None]
    assert (found["flags"][2].as_py(), found["label_score"][2].as_py()) == (["outlier"], None)
    assert found["suggested_confidence"].to_pylist() == [0.5, 0.5, None, None]
    assert [note[-3:] for note in notes[:2]] == ["zz.", "dd."]


def test_a_file_without_decisions_changes_nothing(read):
    found, notes, classes = apply_decisions(audited(), read("id,decision,label\n"), ["tea"])
    assert (found["status"], found["decision"].null_count) == (audited()["status"], 4)
    assert (notes, classes) == ([], ["tea"])


@pytest.mark.parametrize("header", ["id", "path"])
@pytest.mark.parametrize(
    "name",
    ["/data/café/1.jpg", "café/1.jpg", "./café/1.jpg", "data\\café\\1.jpg", "../" * 20 + "data/café/1.jpg"],
)
def test_a_sample_may_be_named_by_its_path_and_its_last_line_holds(read, header, name):
    decisions = read(f"{header},decision,reason\ncc,keep,\n{name},drop,dark, and blurred\n")
    found = apply_decisions(audited(), decisions, ["tea"]).samples
    assert found["decision"].to_pylist() == [None, None, "drop", None]
    assert found["reason"][2].as_py() == "dark, and blurred"


def test_a_path_that_fits_two_files_is_refused(read):
    with pytest.raises(InputError, match=r"line 3: '1.jpg' fits 2 samples"):
        apply_decisions(audited(), read("id,decision\n2.jpg,drop\n1.jpg,drop\n"), ["tea"])


def test_a_relabel_adds_a_class_at_the_end_and_says_so(read):
    text = "id,decision,label\ncc,relabel,mate\naa,relabel,chai\nbb,relabel,Mate\nzz,relabel,unused\n"
    _, notes, classes = apply_decisions(audited(), read(text), ["tea"])
    assert classes == ["tea", "mate", "chai"]
    assert "'mate', 'chai'" in notes[-1]


@pytest.mark.parametrize(("typed", "name"), [("café", "cafe\u0301"), ("TEA", "tea"), ("7", "007")])
def test_a_relabel_finds_its_class_however_it_is_spelt(read, typed, name):
    found = apply_decisions(audited(), read(f"id,decision,label\ncc,relabel,{typed}\n"), [name])
    assert (found.samples["label"][2].as_py(), found.classes) == (name, [name])


@pytest.mark.parametrize("typed", ["TEA", '"tea, mate"'])
def test_a_label_that_could_be_several_classes_is_refused(read, typed):
    with pytest.raises(InputError, match="line 2: relabel takes one class"):
        apply_decisions(audited(), read(f"id,decision,label\ncc,relabel,{typed}\n"), ["tea", "Tea", "mate"])


def test_a_keep_overrules_the_filters_but_no_condition_or_task(read):
    samples = table(4, id=list("abcd"), status=["kept"] * 3 + ["filtered"], height=[64, 64, 9, 64])
    reviewed = apply_decisions(samples, read("id,decision\na,keep\nc,keep\nd,keep\n"), []).samples
    chosen = select(reviewed, None, [], Select(filters={"min_side": 100}, where="height > 10"))
    assert chosen.samples["status"].to_pylist() == ["kept", "filtered", "filtered", "filtered"]
    assert "select.where leaves out 1 that audit.decisions keeps" in chosen.notes[0]


@pytest.mark.parametrize(("line", "notes"), [("aa,keep,", 1), ("aa,relabel,tea", 1), ("aa,drop,", 0)])
def test_a_leak_that_a_decision_keeps_is_named(read, line, notes):
    samples = table(1, id=["aa"], status=["leak"], label=["tea"])
    found = apply_decisions(samples, read(f"id,decision,label\n{line}\n"), ["tea"])
    assert [note[-9:] for note in found.notes] == ["leak: aa."] * notes


@pytest.mark.parametrize("strategy", ["representative", "random", "first"])
@pytest.mark.parametrize("size", [{"per_class": 20}, {"total": 82}])
def test_each_decision_moves_one_pick_in_its_own_classes(read, strategy, size):
    label, features = np.repeat(list("abcd"), 50), np.random.default_rng(0).normal(size=(200, 32))
    samples, options = table(200, label=label), Select(strategy=strategy, **size)
    ids = samples["id"].to_pylist()

    def picks(lines):
        reviewed = apply_decisions(samples, read(f"id,decision,label\n{lines}"), list("abcd")).samples
        return set(np.flatnonzero(select(reviewed, features, [], options, samples).samples["repeat"]))

    before = picks("")
    dropped, moved, kept = *sorted(before)[:2], min(set(range(50, 100)) - before)
    after = picks(f"{ids[dropped]},drop,\n{ids[moved]},relabel,b\n{ids[kept]},keep,\n")
    assert {moved, kept} <= after
    assert sorted(label[list(after - before)]) == list("aab")
    assert sorted(label[list(before - after)]) == list("abb")


def test_kept_samples_survive_even_beyond_the_quota(read):
    reviewed = apply_decisions(table(3, id=list("abc")), read("id,decision\nb,keep\nc,keep\n"), []).samples
    chosen = select(reviewed, None, [], Select(total=1, strategy="first"))
    assert chosen.samples["repeat"].to_pylist() == [0, 1, 1]
    assert "keeps 1 more" in chosen.notes[0]
