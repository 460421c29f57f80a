"""If these changed, an upgrade would move evaluation samples into train unnoticed."""

import pyarrow as pa

from shardmill.samples.schema import sample_ids
from shardmill.sources.splits import carve


def test_ids_and_carved_splits_are_those_of_the_first_release():
    ids = sample_ids("folder", [f"cat/{number}.jpg" for number in range(12)])
    samples = pa.table({"id": ids, "group": [None] * 8 + list("abcd"), "split": ["train"] * 12})
    assert ids[0].as_py() == "3f0cd7b7ce84deb497142f88"
    splits = carve(samples, {"val": 0.3, "test": 0.3}, seed=7).to_pylist()
    assert " ".join(splits) == "val train val train train train train train val train train test"
