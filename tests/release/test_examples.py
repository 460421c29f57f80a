"""Every fenced block of the README and the manual, run on made-up data or else checked."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
import yaml

import shardmill
from shardmill.cli import main
from shardmill.recipe import Recipe
from shardmill.recipe.loading import make_recipe
from support import manual
from support.docs import PAGES, ROOT, blocks_of
from support.servers import program

BLOCKS = [block for page in PAGES for block in blocks_of(page)]
SMALLEST = {"name": "a", "sources": [{"kind": "folder", "uri": "photos"}]}
# They wait for ever, need a server of the user's, or are run by .ci/installs.
ONLY_PARSED = {"serve", "deploy", "demo", "view"}
# Checked for the shell's syntax, and for the project's paths that they name.
OTHER_PROGRAMS = {"aws", "cd", "docker", "echo", "export", "for", "git", "kubectl", "source"}


@pytest.fixture(scope="module")
def made_up(tmp_path_factory, prefect_server):
    """The working directory of all examples."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("examples"))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield manual.make_up(folder)


def at_home(text, made_up):
    """An example with made-up data in place of the user's. What still leads elsewhere must not run."""
    for theirs, ours in made_up.swaps.items():
        text = text.replace(theirs, ours)
    assert not re.search(r"""://|(?<![^\s"'=])(~/|/\w)""", text), "give it a stand-in in support/manual.py"
    return text


def check_python(block, made_up):
    names = made_up.names.setdefault(block.page, manual.given_names(block.page.name, made_up))
    exec(compile("\n" * block.line + at_home(block.text, made_up), str(block.page), "exec"), names)


def check_sh(block, made_up):
    subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
    for line in re.split(r"\n|&&", block.text.replace("\\\n", " ")):
        words = shlex.split(line, comments=True)
        while words and re.match(r"\w+=", words[0]):
            del words[0]
        for path in re.findall(r"\b(?:infra|benchmarks|examples|deployments)/[\w./-]+", " ".join(words)):
            assert (ROOT / path).exists() or path == "infra/kubernetes/mine", path
        match words:
            case ["shardmill", command, *rest] if command not in ONLY_PARSED and "://" not in line:
                parse([command, *rest])
                main(shlex.split(at_home(line, made_up), comments=True)[1:])
            case ["shardmill", *rest] | ["docker", "compose", "run", "--rm", "shardmill", *rest]:
                parse(rest)
            case ["make", *targets]:
                subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
            case ["pip", "install", what]:
                assert re.fullmatch(r"\.(\[.*\])?|shardmill(\[.*\])? @ git\+.*", what), "it is on no index"
                extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
                    "optional-dependencies"
                ]
                assert set(re.findall(r"(?<=[\[,])\w+", what)) <= extras.keys()
            case ["python", script, *rest]:
                source = (ROOT / script).read_text() + (ROOT / "benchmarks/common.py").read_text()
                assert [flag for flag in rest if flag.startswith("--") and f'"{flag}"' not in source] == []
            case ["prefect", *rest]:
                from prefect.cli._app import _app

                _app.parse_args(rest, exit_on_error=False)
            case [name, *_]:
                assert name in OTHER_PROGRAMS, f"nothing checks `{line}`"


def parse(arguments):
    from shardmill.cli.app import app

    _, bound, _ = app.parse_args(arguments, exit_on_error=False)
    make_recipe(SMALLEST, bound.arguments.get("overrides") or ())


def check_yaml(block, made_up):
    document = yaml.safe_load(block.text)
    if "trigger" in document:  # tests/deployments/test_serve.py also sets it off
        from prefect.events import AutomationCore

        AutomationCore.model_validate(yaml.safe_load(block.text.replace("YOUR-DEPLOYMENT-ID", "a" * 32)))
    elif document.keys() & {"resources", "configMapGenerator"}:
        manifests = shutil.copytree(ROOT / "infra/kubernetes", made_up.folder / f"kubernetes-{block.line}")
        (manifests / "mine").mkdir()
        (manifests / "mine/kustomization.yaml").write_text(yaml.dump({"resources": ["../worker"]} | document))
        subprocess.run([program("kubectl"), "kustomize", manifests / "mine"], check=True, capture_output=True)
    else:
        lines = block.text.splitlines()
        are_choices = len(document) == 1 and len({line.split(":")[0] for line in lines}) == 1
        for recipe in map(yaml.safe_load, lines) if are_choices else [document]:
            Recipe(**SMALLEST | recipe)


def check_json(block, made_up):
    """The config.json of a weights file."""
    import timm

    config = json.loads(block.text)
    assert timm.is_model(config["architecture"])
    assert len(config["mean"]) == len(config["std"]) == 3


def check_csv(block, made_up):
    """A decisions file."""
    from shardmill.audit import read_decisions

    (path := made_up.folder / "decisions.csv").write_text(block.text)
    assert len(read_decisions(str(path)).lines) == len(block.text.splitlines()) - 1


def check_diagram(block, made_up):
    """The stages, or the layout of a store."""
    if "→" in block.text:
        assert block.text.strip().split(" → ") == list(made_up.stages)
        return
    for line in block.text.splitlines():
        pattern = re.sub(r"<\w+>|…", "*", line.split()[0]).rstrip("/")
        assert any(any(store.glob(pattern)) for store in made_up.stores), f"no store has {line}"


CHECKS = {
    "python": check_python,
    "sh": check_sh,
    "yaml": check_yaml,
    "json": check_json,
    "csv": check_csv,
    "": check_diagram,
    "text": check_diagram,
}


@pytest.mark.parametrize("page", sorted({block.page for block in BLOCKS}), ids=lambda page: page.name)
def test_a_page_s_blocks_work_in_their_order(page, made_up):
    for block in (block for block in BLOCKS if block.page == page):
        print(f"The block at {block}")
        CHECKS[block.language](block, made_up)


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("python", "from shardmill.knn import find"),
        ("python", "print('s3://bucket/store')"),
        ("sh", "shardmill serve a.yaml --nightly"),
        ("sh", "shardmill deploy a.yaml --pool cpu --set select.per_kind=1"),
        ("sh", "shardmill export store/datasets/photos /srv/photos"),
        ("sh", 'pip install ".[plots]"'),
        ("sh", "python benchmarks/knn.py --quickly"),
        ("sh", "unheard-of --flag"),
        ("yaml", "audit: {labels: mend}"),
        ("", "datasets/<name>/newest"),
    ],
)
def test_a_wrong_block_fails(language, text, made_up):
    from cyclopts import CycloptsError

    with pytest.raises((AssertionError, ImportError, ValueError, CycloptsError)):
        CHECKS[language](BLOCKS[0]._replace(text=text), made_up)


def test_the_training_example_trains(made_up, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train.py", made_up.version, "--epochs=1"])
    runpy.run_path(str(ROOT / "examples/train.py"), run_name="__main__")
    assert "epoch 0: training accuracy" in capsys.readouterr().out


def test_the_example_flow_leaves_out_what_has_no_licence(made_up, monkeypatch, capsys):
    paths = sorted(made_up.folder.glob("photos/cat/*.jpg"))
    rows = [f"{path},{'CC0' if number % 2 else ''}" for number, path in enumerate(paths)]
    (made_up.folder / "licensed.csv").write_text("\n".join(["path,license", *rows]))
    monkeypatch.setattr(sys, "argv", ["custom_flow.py", "licensed.csv"])
    runpy.run_path(str(ROOT / "examples/custom_flow.py"), run_name="__main__")
    assert "{'kept': 7, 'filtered': 7}" in capsys.readouterr().out


def test_the_example_step_keeps_the_sharpest_half(made_up, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["custom_step.py", "photos"])
    runpy.run_path(str(ROOT / "examples/custom_step.py"), run_name="__main__")
    rows = shardmill.open_dataset("shardmill-store/datasets/sharp-photos").samples.to_pylist()
    cats = sorted((row["sharpness"], row["status"]) for row in rows if row["label"] == "cat")
    assert [status for _, status in cats] == ["unselected"] * 7 + ["kept"] * 7
