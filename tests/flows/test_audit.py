"""The audit in a run: it reads the files, keeps its verdicts, and its findings reach the version."""

import pytest

from shardmill import flows
from shardmill.audit import proof
from shardmill.errors import InputError
from shardmill.store.versions import open_version
from support.copies import PHOTO, STRANGERS, smaller
from support.runs import recipe_for


def test_captions_pass_to_the_copy_that_stays_and_no_pair_is_read_twice(tmp_path, store, model, monkeypatch):
    for name, image in {"small": smaller(PHOTO), "large": PHOTO, "other": STRANGERS[0]}.items():
        image.save(tmp_path / f"{name}.png")
    (tmp_path / "list.csv").write_text("path,caption\nsmall.png,some blobs\nlarge.png,\nother.png,more\n")
    recipe = recipe_for(
        tmp_path, store, model, sources=[{"kind": "table", "uri": str(tmp_path / "list.csv")}]
    )

    with pytest.raises(InputError, match="max_dropped"):
        flows.run(recipe | {"max_dropped": 0.2})
    monkeypatch.setattr(proof, "compare", lambda *files: pytest.fail("a pair was read again"))
    result = flows.run(recipe | {"audit": {"labels": "ignore"}})

    rows = open_version(result.uri).table().to_pylist()
    assert [row["status"] for row in rows] == ["duplicate", "kept", "kept"]
    assert rows[1]["captions"] == ["some blobs"]
