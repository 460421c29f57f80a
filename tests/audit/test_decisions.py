import pytest

from shardmill.audit import apply_decisions, audit, read_decisions
from shardmill.errors import InputError
from shardmill.recipe.audit import Audit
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
    assert [tuple(row.values()) for row in read(text, encoding).to_pylist()] == [
        ("aa", "keep", None),
        ("bb", "drop", None),
        ("cc", "relabel", "café"),
    ]


def test_only_a_formula_guard_loses_its_apostrophe(read):
    found = read("id,decision,label\na,relabel,'=1+1\nb,relabel,'tis\nc,relabel,''-\nd,relabel,' @\n")
    assert found["label"].to_pylist() == ["=1+1", "'tis", "'-", " @"]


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
    samples = table(
        4,
        id=["aa", "bb", "cc", "dd"],
        status=["duplicate", "kept", "mislabeled", "failed"],
        label=["tea"] * 4,
        labels=[None, None, ["tea"], None],
    )
    return audit(samples, None, Audit()).samples


def test_decisions_overrule_the_audit_and_name_what_they_cannot_change(read):
    found, notes = apply_decisions(audited(), read(CLEAN + "dd,keep,\nzz,drop,\n"), ["café", "tea"])
    assert found["status"].to_pylist() == ["kept", "filtered", "kept", "failed"]
    assert found["label"].to_pylist() == ["tea", "tea", "café", "tea"]
    assert found["labels"].to_pylist() == [None, None, ["café"], None]
    assert [note[-3:] for note in notes] == ["zz.", "dd."]


def test_a_file_without_decisions_changes_nothing(read):
    assert apply_decisions(audited(), read("id,decision,label\n"), ["tea"]) == (audited(), [])


def test_a_relabel_to_no_class_is_refused(read):
    with pytest.raises(InputError, match=r"'café'.*tea"):
        apply_decisions(audited(), read(CLEAN), ["tea"])


def test_a_keep_overrules_the_filters(read):
    reviewed = apply_decisions(audited(), read("id,decision\naa,keep\n"), ["tea"]).samples
    chosen = select(reviewed, None, None, ["tea"], Select(filters={"min_side": 100})).samples
    assert chosen["status"].to_pylist()[:2] == ["kept", "filtered"]


def test_a_relabel_finds_its_class_however_the_accent_is_spelt(read):
    assert apply_decisions(audited(), read(CLEAN), ["cafe\u0301"]).samples["label"][2].as_py() == "cafe\u0301"


@pytest.mark.parametrize(("line", "notes"), [("aa,keep,", 1), ("aa,relabel,tea", 1), ("aa,drop,", 0)])
def test_a_leak_that_a_decision_keeps_is_named(read, line, notes):
    samples = table(1, id=["aa"], status=["leak"])
    found = apply_decisions(samples, read(f"id,decision,label\n{line}\n"), ["tea"])
    assert [note[-9:] for note in found.notes] == ["leak: aa."] * notes
