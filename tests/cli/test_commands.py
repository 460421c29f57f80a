import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shardmill.cli import main
from support.pictures import encoded, image_folder, picture
from support.runs import recipe_for, shardmill, write_recipe
from support.versions import publish

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        try:
            main(list(map(str, arguments)))
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return image_folder(tmp_path / "photos", {"[bold]cat": 6, "dog": 3})


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["run", "nowhere"], "nowhere does not exist"),
        (["run", "nothing.yaml"], "nothing.yaml does not exist"),
        (["run", "empty"], "empty"),
        (["run", "photos", "--set", "select.per_clas=1"], "did you mean per_class"),
        (["run", "photos", "--set", "embed.model=./weights.pt"], "weights.pt"),
        (["run", "photos", "--set", "embed.device=cuda:99"], "cuda"),
        (["run", "photos", "--refresh", "all"], "the stages are"),
        (["run", "recipe.yaml", "--store", "recipe.yaml/store"], "recipe.yaml/store can't be written"),
        (["inspect", "photos"], "not a shardmill dataset"),
        (["gc", "--store", "photos"], "not a shardmill store"),
    ],
)
def test_bad_input_is_one_sentence_and_status_2(cli, photos, tmp_path, monkeypatch, arguments, named):
    (tmp_path / "empty").mkdir()
    write_recipe(tmp_path / "recipe.yaml", recipe_for(photos, tmp_path / "store"))
    monkeypatch.setattr("shardmill.flows.starting._on_a_server", lambda: pytest.fail("the work began"))
    status, out, err = cli(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert named in err
    assert not (tmp_path / "shardmill-store").exists()


def test_every_command_gives_the_version(cli):
    assert cli("icgan", "extract", "--version") == cli("run", "--version") == cli("--version")


def test_an_unknown_flag_is_bad_input(cli):
    assert cli("run", "x", "--jsno")[0] == 2


def test_the_commands_of_a_datasets_life(cli, photos, tmp_path, prefect_server):
    recipe, dataset = write_recipe(tmp_path / "r.yaml", recipe_for(photos, "store")), "store/datasets/photos"
    first = json.loads(cli("run", recipe, "--json")[1])
    assert first["counts"] == {"kept": 9} and set(first["stages"]["ingest"]) == {
        "computed",
        "reused",
        "seconds",
    }
    assert "[bold]cat 6, dog 3" in cli("inspect", dataset)[1]

    picture(1).save(photos / "dog/new.jpg")
    (photos / "dog/000.jpg").unlink()
    assert re.search(r"ingest +would compute 1, reuse 8", cli("run", recipe, "--dry-run")[1])
    status, _, refusal = cli("run", recipe)
    assert status == 2 and "lost 1 of its 9" in refusal and "--accept-loss" in refusal
    assert "report.html" in cli("run", recipe, "--accept-loss")[1]
    changes = json.loads(cli("diff", first["uri"], dataset, "--json")[1])
    assert [[Path(row["source"]).name for row in changes[kind]] for kind in ("added", "removed")] == [
        ["new.jpg"],
        ["000.jpg"],
    ]
    assert "000.jpg  (no longer listed)" in cli("diff", first["uri"], dataset)[1]

    gc = ("gc", "--store", "store", "--keep-last", "1", "--keep-days", "0")
    assert cli(*gc, "--dataset", "phots")[0] == 2
    assert first["version"] not in cli(*gc[:-2])[1]  # unlike a recipe, it spares the last week's by default
    assert first["version"] in cli(*gc, "--dataset", "photos")[1]
    cli("pin", first["uri"])
    assert first["version"] not in cli(*gc)[1]
    cli("pin", first["uri"], "--remove")
    assert first["version"] in cli(*gc)[1] and Path(first["uri"]).exists()
    assert "Freed" in cli(*gc, "--yes")[1] and not Path(first["uri"]).exists()

    assert cli("export", dataset, "fixed")[0] == cli("verify", "fixed")[0] == 0
    (tmp_path / "fixed/samples.parquet").unlink()
    status, _, err = cli("verify", "fixed")
    assert status == 1 and "samples.parquet" in err


def test_inspect_counts_each_class_of_a_multi_label_sample(cli, tmp_path):
    data = encoded(picture(0))
    version = publish(tmp_path, [{"data": data, "labels": ["cat", "dog"]}, {"data": data, "label": "cat"}])
    assert json.loads(cli("inspect", version.uri, "--json")[1])["class_counts"] == {"cat": 2, "dog": 1}


def test_help_and_inspect_import_nothing_heavy(tmp_path):
    code = """
import contextlib, sys
from shardmill.cli import main
main(["--help"])
assert not {"numpy", "pyarrow", "pydantic"} & set(sys.modules)
with contextlib.suppress(SystemExit):
    main(["inspect", "."])
assert not {"prefect", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path, capture_output=True)


def test_the_demo_catches_what_it_planted_and_its_result_trains(tmp_path, prefect_server):
    demo = shardmill("demo", cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    scores = {
        name: tuple(map(int, numbers))
        for name, *numbers in re.findall(
            r"^(\w[\w ]+?) +caught (\d+) of (\d+); (\d+) flagged", demo.stdout, re.M
        )
    }
    assert scores["Broken files"] == (6, 6, 0)
    for name, least in [("Copies", 0.8), ("Leaks", 0.8), ("Wrong labels", 0.6)]:
        assert scores[name][0] >= least * scores[name][1], demo.stdout
    assert scores["Copies"][2] + scores["Leaks"][2] <= 9

    train = [
        sys.executable,
        ROOT / "examples/train.py",
        "shardmill-demo/store/datasets/digits",
        "--epochs",
        "1",
    ]
    subprocess.run(train, check=True, cwd=tmp_path, capture_output=True)
