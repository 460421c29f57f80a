import json
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from shardmill.cli import main

HERE = Path(__file__).parent


@pytest.fixture
def stored(tmp_path):
    """A copy of what the first release stored, and what was true of it then."""
    with tarfile.open(HERE / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    facts = json.loads((HERE / "format-1.json").read_text())
    dataset = tmp_path / "store" / "datasets" / "shapes"
    old, new = (dataset / version for version in facts["versions"])
    return SimpleNamespace(
        root=tmp_path, store=tmp_path / "store", dataset=dataset, old=old, new=new, **facts
    )


@pytest.fixture
def answer(capsys):
    """Runs a command with --json, and gives what it printed."""

    def run(*arguments):
        capsys.readouterr()
        main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return run
