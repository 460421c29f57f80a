import pytest

from shardmill.audit import audit
from shardmill.recipe.audit import Audit
from support.curation import pictured
from support.pictures import picture


@pytest.mark.parametrize(
    ("masks", "statuses"),
    [
        (["a", "a"], ["duplicate", "kept"]),
        (["a", "b"], ["kept", "kept"]),
        ([None, "a"], ["duplicate", "kept"]),
    ],
)
def test_a_copy_goes_only_for_one_that_has_its_mask(masks, statuses):
    samples, evidence = pictured([picture(0)] * 2, mask_sha256=masks)
    rows = sorted(audit(samples, evidence, Audit()).samples.to_pylist(), key=lambda row: row["status"])
    assert [row["status"] for row in rows] == statuses
    assert rows[1]["mask_sha256"]
    assert bool(rows[1]["flags"]) == (masks == ["a", "b"])
