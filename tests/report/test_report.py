import io
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shardmill.report import class_chart, counts, duplicates_sheet, findings, render_report
from shardmill.report.featuremap import feature_map, lay_out
from shardmill.report.user_columns import summaries
from shardmill.samples.schema import STATUSES, from_published, published_table
from support.pictures import encoded
from support.reports import previews, report_inputs, sample_table


def copy_of(number, score=0.9, status="duplicate", flag="duplicate"):
    return {"status": status, "flags": [flag], "duplicate_of": f"s{number}", "duplicate_score": score}


def shown(found):
    return [(group.lead, group.beside, group.more) for group in found.groups]


ROW = st.fixed_dictionaries(
    {
        "status": st.sampled_from(STATUSES),
        "split": st.sampled_from(["train", "val", "avoid"]),
        "label": st.sampled_from(["cat", "dog", None]),
        "flags": st.lists(st.sampled_from(STATUSES[3:-1]), unique=True),
        "duplicate_of": st.sampled_from([None, "s0", "s1", "s2", "elsewhere"]),
    }
)


@given(st.lists(ROW, max_size=8), st.integers(0, 3))
def test_any_table_gives_a_page_whose_funnel_adds_up(rows, k):
    samples = sample_table([row | {"flags": []} if row["status"] == "failed" else row for row in rows])
    graph = {"features": np.eye(8), "neighbor_indices": np.tile(np.arange(k), (8, 1))}
    page = render_report(report_inputs(samples, **graph, previous=("v1", published_table(samples.slice(1)))))
    own = [row["status"] for row in rows if row["split"] != "avoid"]
    assert f"<b>{own.count('kept')}</b> of {len(own)} image" in page
    assert sum(map(int, re.findall(r"<td>−(\d+)</td>", page))) == len(own) - own.count("kept")
    for status, row in re.findall(r'<tr data-status="(\w+)">(.*?)</tr>', page, re.DOTALL):
        heading = re.search(rf'<section id="{status}">\s*<h2>.*?<small>(.*?)</small>', page)[1]
        said = [f"{count} dropped" for count in re.findall(r"−(\d+)", row)]
        said += re.findall(r"\d+ flagged and kept", row)
        assert heading.split(" · ")[: len(said)] == said


@given(st.lists(ROW, max_size=5))
def test_a_section_with_room_shows_every_sample_that_its_count_has(rows):
    # No sample is its own match.
    samples = sample_table(
        [r | {"duplicate_of": None} if r["duplicate_of"] == f"s{n}" else r for n, r in enumerate(rows)]
    )
    sections = {
        "duplicate": findings.duplicates(samples),
        "leak": findings.leaks(samples),
        "lookalike": findings.lookalikes(samples),
        **{name: findings.most_suspect(samples, name) for name in ("mislabeled", "miscaptioned", "outlier")},
    }
    totals = {row.status: row.dropped + row.flagged + row.gone for row in counts.funnel(samples)}
    for status, section in sections.items():
        assert section.shown == section.total == totals.get(status, 0)


def section_of(page, name):
    return re.search(rf'<section id="{name}">.*?</section>', page, re.DOTALL)[0]


@pytest.mark.parametrize("status", STATUSES[2:])
def test_examples_are_spread_over_the_classes_and_the_rest_is_counted(status):
    """The cats come first in the table, have the highest scores, and would fill any section."""
    labels = ["cat"] * 200 + ["dog", "eel"]
    rows = [
        {"status": status, "reason": "Not needed for select.total of 3.", "duplicate_of": f"s{202 + number}"}
        | ({"label": None, "labels": [label]} if label == "eel" else {"label": label})
        | dict.fromkeys(("label_score", "outlier_score", "caption_score"), 0.9 if label == "cat" else 0.6)
        for number, label in enumerate(labels)
    ]
    page = render_report(report_inputs(sample_table(rows + [{}] * 202), classes=["cat", "dog", "eel"]))
    section = section_of(page, status)
    ids = {int(number) for number in re.findall(r'data-id="s(\d+)"', section)} & set(range(202))
    assert {200, 201} < ids
    assert f"This page shows {len(ids)} of these 202." in section
    assert "202 dropped" in section
    assert status not in ("filtered", "unselected") or "Not needed for select.total of 3." in section
    pictured = len(set(re.findall(r'data-id="(\w+)"', page)))
    assert f"thumbnails of {pictured} of the 404" in page
    assert "shardmill view STORE/datasets/pets/v2" in page


def test_a_suspect_caption_and_the_confidence_of_a_suggestion_are_shown():
    bad = [{"text": "a <bus>", "score": 0.9, "reason": "Others fit better."}]
    rows = [{"flags": ["miscaptioned"], "captions": ["a cat"], "bad_captions": bad, "caption_score": 0.9}]
    rows += [{"flags": ["mislabeled"], "suggested_label": "dog", "suggested_confidence": 0.75}]
    page = render_report(report_inputs(sample_table(rows)))
    for text in ("<q>a &lt;bus&gt;</q>", "Others fit better.", "<q>a cat</q>", ">0.90<"):
        assert text in section_of(page, "miscaptioned")
    assert "confidence 0.75" in section_of(page, "mislabeled")


def test_the_same_inputs_give_the_same_page_however_the_table_is_chunked():
    samples = sample_table([{}] * 30 + [copy_of(0), {"flags": ["outlier"]}, {"status": "failed"}])
    features = np.random.default_rng(0).normal(size=(32, 6)).astype(np.float16)
    chunked = pa.Table.from_batches(samples.to_batches(7))
    assert render_report(report_inputs(samples, features=features)) == render_report(
        report_inputs(chunked, features=features)
    )


def test_duplicates_come_largest_group_first_then_least_certain():
    rows = [{}, {}, {}, copy_of(0, 0.99), copy_of(1, 0.7), *[copy_of(2)] * 6]
    assert shown(findings.duplicates(sample_table(rows))) == [(2, [5, 6, 7, 8], 2), (1, [4], 0), (0, [3], 0)]


def test_a_conflict_is_one_group_and_so_is_a_placeholder():
    placeholder = {"status": "filtered", "flags": ["duplicate"], "image": 2}
    rows = [copy_of(1, status="kept"), copy_of(0, status="kept"), placeholder, placeholder]
    assert shown(findings.duplicates(sample_table(rows))) == [(None, [2, 3], 0), (0, [1], 0)]


@pytest.mark.parametrize("status", ["leak", "kept"])
def test_a_leak_counts_once_though_both_rows_name_it(status):
    rows = [
        copy_of(1, status=status, flag="leak"),
        copy_of(0, status="kept", flag="leak") | {"split": "test"},
    ]
    assert shown(findings.leaks(sample_table(rows))) == [(1, [0], 0)]
    (step,) = counts.funnel(sample_table(rows))
    assert (step.dropped, step.flagged) == ((1, 0) if status == "leak" else (0, 1))


def test_a_suspect_label_stands_beside_its_neighbours_and_not_its_copies():
    suspect = {"flags": ["mislabeled"]}
    rows = [{"status": "failed"}, suspect | {"image": 0, "label_score": 0.6}, copy_of(1) | {"image": 1}]
    rows += [{"image": 2}, suspect | {"image": 3, "label_score": 0.9}]
    near = np.array([[1, 3, 2], [0, 2, 3], [0, 1, 3], [2, 1, 0]])
    assert shown(findings.suspect_labels(sample_table(rows), near)) == [(4, [3, 1], 0), (1, [4, 3], 0)]


def test_classes_count_repeats_several_labels_and_other_splits():
    rows = [{"repeat": 3}, {"label": None, "labels": ["cat", "dog"]}, {"label": None}, {"split": "val"}]
    rows += [{"label": "dog", "status": "unselected"}] * 2
    found = counts.class_counts(sample_table(rows), ["cat", "dog", "eel"])
    assert (found.names, found.before.tolist(), found.after.tolist()) == (
        ["dog", "cat", "eel"],
        [3, 2, 0],
        [1, 4, 0],
    )
    assert (found.others["val"].tolist(), found.unlabelled) == ([0, 1, 0], 1)


def test_failures_that_differ_only_in_details_share_a_reason():
    texts = ["HTTP 404", "cut off after 10 bytes", "HTTP 500", "cut off after 2,048 bytes", "HTTP 404"]
    texts += ["no file /a/b.jpg", "no file /a/c.jpg", "no file /d.png"]
    found = counts.reasons(sample_table([{"status": "failed", "reason": text} for text in texts]), "failed")
    assert [(reason.rows, reason.varies) for reason in found] == [
        ([5, 6, 7], True),
        ([0, 4], False),
        ([1, 3], True),
        ([2], False),
    ]


def test_the_map_separates_clusters_that_no_plane_can():
    rng = np.random.default_rng(0)
    cluster = np.arange(600) % 20
    at = lay_out((np.eye(32)[cluster] + rng.normal(0, 0.08, (600, 32))).astype(np.float32))
    apart = np.linalg.norm(at[:, None] - at, axis=2) + np.eye(600)
    assert (cluster[apart.argmin(axis=1)] == cluster).mean() > 0.95


@pytest.mark.parametrize("features", [np.zeros((5, 4)), np.arange(5.0)[:, None], np.eye(5) * 1e30])
def test_the_map_stays_in_its_frame_for_awkward_features(features):
    at = lay_out(features.astype(np.float32))
    assert ((at >= 0) & (at <= 1)).all()


def test_every_section_full_of_long_text_and_noise_stays_under_15_mb():
    long = '"' * 300
    classes = [f"{long}{number}" for number in range(1000)]
    rows = [{"split": "val"}] * 100 + [copy_of(3900 + number % 100) for number in range(600)]
    rows += [copy_of(number, status="leak", flag="leak") for number in range(100)]
    rows += [{"flags": ["mislabeled"], "suggested_label": long[:200]}] * 100 + [{"flags": ["outlier"]}] * 100
    rows += [
        {"status": s, "reason": long + "x" * (n % 20)} for n in range(200) for s in ("failed", "filtered")
    ]
    rows += [copy_of(3800 + number % 50, status="kept", flag="lookalike") for number in range(300)]
    rows += [{"decision": "keep"}] * 50
    rows += [{"flags": ["miscaptioned"], "bad_captions": [{"text": long, "reason": long}] * 9}] * 100
    rows += [{"status": "unselected", "reason": long + "x" * (n % 20)} for n in range(200)]
    rows += [{}] * (4000 - len(rows))
    text = {"key": long, "source": long, "captions": [long], "reason": long}
    text |= {f"user.{long}{number}": long for number in range(6)}
    samples = sample_table([text | {"label": classes[n % 1000]} | row for n, row in enumerate(rows)])
    rng = np.random.default_rng(0)
    noise = encoded(Image.fromarray(rng.integers(0, 256, (96, 96, 3), np.uint8)), quality=90)
    inputs = report_inputs(
        samples,
        classes=classes,
        notes=[long * 9] * 99,
        features=rng.normal(size=(4000, 2)),
        neighbor_indices=rng.integers(1750, 4000, (4000, 8)),
        previews=lambda rows: iter([noise] * len(rows)),
        previous=("v1", published_table(sample_table([{"split": "test", "sha256": "old"}] * 200))),
    )
    page = render_report(inputs)
    assert page.count("data:image/jpeg") > 1200
    assert len(page.encode()) < 15e6


def test_pictures_for_the_ui_are_small():
    classes = [f"class {number}" for number in range(500)]
    samples = sample_table([{"label": name} for name in classes] + [copy_of(number) for number in range(50)])
    for data in (class_chart(samples, classes), duplicates_sheet(samples, previews)):
        assert Image.open(io.BytesIO(data)).format == "WEBP"
        assert len(data) < 40_000
    assert duplicates_sheet(samples.slice(0, 500), previews) is None


def test_the_report_imports_no_model_library():
    script = "import sys, shardmill.report; assert not {'torch', 'sklearn', 'prefect'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("copy", "duplicates", "leaks"),
    [(copy_of(0), [(0, [2], 0)], [0]), (copy_of(1, status="kept"), [(None, [2], 0)], [0, 2])],
    ids=["dropped", "flagged"],
)
def test_a_duplicate_that_also_leaks_is_shown_beside_the_right_image(copy, duplicates, leaks):
    rows = [
        copy_of(1, status="kept", flag="leak"),
        copy_of(0, status="kept", flag="leak") | {"split": "test"},
    ]
    samples = sample_table([*rows, copy | {"flags": ["duplicate", "leak"]}])
    assert shown(findings.duplicates(samples)) == duplicates
    assert shown(findings.leaks(samples)) == [(1, [row], 0) for row in leaks]


def test_an_evaluation_duplicate_is_not_judged_by_its_score_for_train():
    samples = sample_table([{"split": "test"}, copy_of(0, 0.17) | {"split": "test"}, {}, copy_of(2, 0.83)])
    assert shown(findings.duplicates(samples)) == [(2, [3], 0), (0, [1], 0)]
    assert re.findall(r'class="score"[^>]*>([^<]*)', render_report(report_inputs(samples))) == ["0.83"]


def test_a_dropped_copy_is_not_offered_for_relabelling():
    flags = {"flags": ["mislabeled", "outlier"]}
    samples = sample_table([flags, copy_of(0) | flags, copy_of(0, status="leak") | flags])
    assert shown(findings.suspect_labels(samples, None)) == shown(findings.most_suspect(samples, "outlier"))
    assert shown(findings.most_suspect(samples, "outlier")) == [(0, [], 0)]


def test_the_map_leaves_out_data_to_avoid():
    samples = sample_table([{}] * 4 + [{"split": "avoid", "status": "filtered"}])
    assert feature_map(samples, [], np.eye(5)).rows.tolist() == [0, 1, 2, 3]


def test_lookalikes_stand_beside_their_match_with_pairs_across_splits_first():
    alike = {"status": "kept", "flag": "lookalike"}
    rows = [{}, {"split": "test"}, copy_of(0, 0.9, **alike), copy_of(1, 0.6, **alike)]
    rows += [
        copy_of(0) | {"flags": ["duplicate", "lookalike"]},
        {},
        copy_of(5, 0.7, "lookalike", "lookalike"),
    ]
    assert shown(findings.lookalikes(sample_table(rows))) == [(1, [3], 0), (0, [2], 0), (5, [6], 0)]


def test_a_leak_between_two_evaluation_splits_is_shown_once():
    rows = [copy_of(1 - n, status="kept", flag="leak") | {"split": s} for n, s in enumerate(["val", "test"])]
    assert shown(findings.leaks(sample_table(rows))) == [(0, [1], 0)]


def test_findings_that_are_only_flagged_are_counted_by_split():
    rows = [{}, copy_of(0), {"split": "test"}, copy_of(2, status="kept") | {"split": "test"}]
    page = render_report(report_inputs(sample_table(rows)))
    assert "Flagged and kept: 1 in <bdi>test</bdi>. The audit drops images only in" in page


def test_suspects_that_a_reviewer_settled_come_last():
    rows = [{"flags": ["outlier"], "outlier_score": score} for score in (0.9, 0.6)]
    assert shown(
        findings.most_suspect(sample_table([rows[0] | {"decision": "keep"}, rows[1]]), "outlier")
    ) == [
        (1, [], 0),
        (0, [], 0),
    ]


def test_columns_of_numbers_are_summarised_even_as_text():
    cells = zip(["9", "10", "", "200"], [0.5, float("nan"), float("inf"), None], strict=True)
    rows = [{"user.price": price, "user.score": score, "user.note": "a1"} for price, score in cells]
    rows[3]["status"] = "filtered"
    price, score = summaries(sample_table(rows))
    assert (price.name, price.count, price.lowest, price.median, price.highest) == ("price", 3, 9, 10, 200)
    assert (price.kept_median, price.kept_histogram.sum(), score.count) == (9.5, 2, 1)


def test_a_stored_table_of_the_first_release_and_a_missing_thumbnail_give_a_page():
    stored = published_table(sample_table([{"flags": ["outlier"]}])).drop_columns(["decision", "cluster"])
    stored = stored.append_column("decision", pa.array(["https://me:secret@host/"]))
    page = render_report(report_inputs(from_published(stored), previews=lambda rows: iter([None])))
    assert "no picture" in page
    assert "<bdi>user_decision</bdi>: <bdi>https://host/</bdi>" in page
