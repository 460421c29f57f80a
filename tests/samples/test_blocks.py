import dataclasses
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from shardmill.audit import audit
from shardmill.knn import Neighbors
from shardmill.recipe.audit import Audit
from shardmill.recipe.select import Select
from shardmill.report import render_report
from shardmill.samples.blocks import copy_rows
from shardmill.select import select
from support.curation import pictured
from support.pictures import picture
from support.reports import report_inputs

VALUES = np.arange(3000 * 1000, dtype=np.int32).reshape(3000, 1000)
ROWS = {
    "a slice": slice(700, 2100),
    "scattered": np.random.default_rng(0).integers(3000, size=500),
    "the ends": np.array([2999, 0, 2999]),
    "none": np.empty(0, int),
}


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.samples.blocks._MAPPED_BYTES", 1 << 20)
    np.save(tmp_path / "values.npy", VALUES)
    return np.load(tmp_path / "values.npy", mmap_mode="r")


def resident_kib(array):
    maps = Path("/proc/self/smaps").read_text()
    return int(re.search(rf"{re.escape(str(array.filename))}\n.*?Rss: *(\d+)", maps, re.DOTALL)[1])


@pytest.mark.parametrize("rows", ROWS.values(), ids=ROWS)
def test_copied_rows_are_those_of_plain_indexing_and_the_caller_s_own(mapped, rows):
    for array in (mapped, VALUES):
        found = copy_rows(array, rows)
        np.testing.assert_array_equal(found, VALUES[rows], strict=True)
        assert found.flags.owndata


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("rows", ROWS.values(), ids=ROWS)
def test_no_page_of_a_map_stays_resident(mapped, rows):
    copy_rows(mapped, rows)
    assert resident_kib(mapped) == 0
    mapped.sum()
    assert resident_kib(mapped) >= VALUES.nbytes // 1024


class OnlyCopied(np.ndarray):
    def __getitem__(self, rows):
        raise AssertionError("Indexing a mapped array keeps its pages resident; use copy_rows.")


def test_the_stages_read_features_and_neighbours_only_by_copying():
    photos = [picture(seed) for seed in range(60)]
    copies = [photos[0].resize((side, side)) for side in range(40, 52)]
    labels = list("ab") * 30 + ["a"] * len(copies)
    samples, plain = pictured([*photos, *copies], 10, label=labels, split=["val"] * 6 + ["train"] * 66)
    features = plain.features.view(OnlyCopied)
    graph, to_train = (
        Neighbors(*(values.view(OnlyCopied) for values in found)) for found in (plain.graph, plain.to_train)
    )
    guarded = dataclasses.replace(plain, features=features, graph=graph, to_train=to_train)
    audited = audit(samples, guarded, Audit()).samples
    assert audited == audit(samples, plain, Audit()).samples

    unlabelled = audited.set_column(audited.column_names.index("label"), "label", audited["group"])
    for table in (unlabelled, audited):
        chosen = select(table, features, [], Select(total=10)).samples
        assert chosen["repeat"].to_numpy()[6:].sum() == 10
    inputs = report_inputs(chosen, classes=["a", "b"], features=features, neighbor_indices=graph.indices)
    assert "<canvas" in render_report(inputs)
