"""docs/api.md against the code.

What is "gone" or "changed" breaks users' programs: mend the code, never the page. An export, flag, key or
field that is "not listed" would be public for good: hide it, or add it to the page.
"""

import ast
import dataclasses
import pkgutil
import re
import tomllib
from typing import get_args

import numpy as np
import pytest

from shardmill import errors, flows
from shardmill.store.history import History
from shardmill.store.objects import Store
from support import surface
from support.docs import PAGES, ROOT, SOURCES, blocks_of
from support.surface import differences, listed_names, rows, spans

PAGE = surface.PAGE.read_text()
PARTS = {
    "python": (surface.listed_python, surface.actual_python),
    "commands": (surface.listed_commands, surface.actual_commands),
    "recipe": (surface.listed_keys, surface.actual_keys),
}


@pytest.fixture(scope="module")
def actual():
    return {part: describe() for part, (_, describe) in PARTS.items()}


def named(**groups):
    return {f"{owner}: {name}": "" for owner, names in groups.items() for name in names}


@pytest.mark.parametrize("part", PARTS)
def test_the_code_has_what_is_listed_and_no_more(part, actual):
    assert differences(PARTS[part][0](PAGE), actual[part]) == []


@pytest.mark.parametrize(
    ("part", "now", "promised", "complaint"),
    [
        ("python", "`set_epoch(epoch)`", "`set_epoch(epoch)`, `close()`", "ShardLoader.close is gone"),
        ("python", "search(x, k=50, queries=None,", "search(x, queries=None, k=50,", "search changed"),
        ("python", "Prefetcher(iterable, device)", "Prefetcher(iterable, device=None)", "Prefetcher changed"),
        ("python", "run(recipe, *, store", "run(recipe, store", "run changed"),
        ("python", "| `parse_image_size(size)` | |", "", "parse_image_size is not listed"),
        ("commands", "`--dry-run`", "`--dry-run`, `--quiet`", "run --quiet is gone"),
        ("commands", "diff OLD NEW", "diff NEW OLD", "diff changed"),
        ("commands", "**`--pool X`**", "`--pool X`", "deploy --pool changed"),
        ("commands", "`--remove`", "", "pin --remove is not listed"),
        ("recipe", "`min_side`", "`min_side`, `max_side`", "select.filters max_side is gone"),
        ("recipe", "metric cosine/l2", "metric cosine/l2/dot", "neighbors metric changed"),
        ("recipe", "**`annotations`**", "`annotations`", "kind: coco annotations changed"),
        ("recipe", "`part_size`, ", "", "compute part_size is not listed"),
    ],
)
def test_a_page_that_promises_something_else_is_noticed(part, now, promised, complaint, actual):
    found = differences(PARTS[part][0](PAGE.replace(now, promised)), actual[part])
    assert any(complaint in each for each in found)


def test_classes_keep_their_bases():
    import pydantic
    import torch

    from shardmill.compat.efficientvit import DataProvider, ImageNetDataProvider
    from shardmill.loaders import ShardDataset
    from shardmill.recipe import Recipe

    assert {errors.ShardmillError, ValueError} <= set(errors.InputError.__mro__)
    assert issubclass(errors.DamagedError, errors.ShardmillError)
    assert issubclass(Recipe, pydantic.BaseModel)
    assert issubclass(ShardDataset, torch.utils.data.Dataset)
    assert issubclass(ImageNetDataProvider, DataProvider)


def _kinds_of_change(stored):
    from shardmill.samples.changes import compare
    from shardmill.samples.schema import from_published
    from shardmill.store.versions import open_version

    return compare(*(from_published(open_version(uri).table()) for uri in (stored.old, stored.new)))._asdict()


def test_fields(stored, answer, monkeypatch):
    from shardmill.loaders import ShardDataset, ShardLoader
    from shardmill.outcome import Stage
    from shardmill.tasks.support import artifacts

    np.save(stored.root / "x.npy", np.eye(3))
    checks = [f"--set=audit.{check}=ignore" for check in ("duplicates", "leaks", "labels", "outliers")]
    said = {
        "run": answer("run", stored.root / "inputs/images", "--store", stored.store, "--dry-run", *checks),
        "inspect": answer("inspect", stored.dataset),
        "similar": answer("similar", stored.dataset, stored.ids["a.png"]),
        "diff": answer("diff", stored.old, stored.new),
        "verify": answer("verify", stored.dataset),
        "gc": answer("gc", "--store", stored.store),
        "knn": answer("knn", stored.root / "x.npy", "--k", 1),
    }
    assert list(said["run"]) == [field.name for field in dataclasses.fields(flows.RunResult)]
    groups = {f"{command} --json": fields for command, fields in said.items()}
    groups |= {f"diff --json: {kind}": rows.column_names for kind, rows in _kinds_of_change(stored).items()}
    groups |= {
        "run --json: stages": said["run"]["stages"],
        "run --json: each stage": said["run"]["stages"]["ingest"],
        "--refresh": get_args(Stage),
        "similar --json: matches": said["similar"]["matches"][0],
        "ShardLoader: batch": next(iter(ShardLoader(stored.dataset, image_size=8, num_workers=0, fit="pad"))),
        "ShardDataset: item": ShardDataset(stored.dataset)[0],
    }

    async def send(event):
        groups[event.event] = event.payload

    monkeypatch.setattr(artifacts, "_send", send)
    history = History(Store(str(stored.store)), "shapes")
    history.store.write(history.unannounced_path(stored.new.name), b"")
    artifacts.announce_version(history, stored.new.name, {}, [])
    assert differences(listed_names(PAGE, "Fields"), named(**groups)) == []


def test_stored_deployments_find_their_flows():
    listed = [(spans(name)[0], spans(entry)[0]) for _, name, entry in rows(PAGE, "Flows")]
    assert len(listed) == sum(path.read_text().count("\n@shardmill_flow(") for path in SOURCES)
    for name, entry in listed:
        flow = pkgutil.resolve_name(path := entry.partition("(")[0])
        assert (flow.name, path + surface.signature_of(flow.fn)) == (name, entry)


def test_environment_variables():
    between_own_processes = {"SHARDMILL_REPORTS_URL", "SHARDMILL_REPORTS_KEY", "SHARDMILL_SERVED_STORES"}
    between_own_processes.add("SHARDMILL_EMBEDDED_API")
    read = {name for path in SOURCES for name in re.findall(r'"(SHARDMILL_\w+)"', path.read_text())}
    assert differences(listed_names(PAGE, "Environment"), named(shardmill=read - between_own_processes)) == []


def test_extras():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    listed = {extra for _, extras, _ in rows(PAGE, "Extras") for extra in spans(extras)}
    assert listed == declared.keys() - {"dev", "bench"}


def test_the_manual_and_the_examples_use_only_what_is_listed():
    public = {
        *surface.listed_python(PAGE),
        *(spans(entry)[0].split("(")[0] for *_, entry in rows(PAGE, "Flows")),
    }
    public |= {name.rsplit(".", 1)[0] for name in public} | {"shardmill.version.published"}
    pages = [page for page in PAGES if page.name != "architecture.md"]
    programs = [path.read_text() for path in ROOT.glob("examples/*.py")]
    programs += [block.text for page in pages for block in blocks_of(page) if block.language == "python"]
    used = set()
    for page in pages:
        used.update(re.findall(r"`(shardmill\.[\w.]*\w)[`(]", page.read_text()))
        programs += re.findall(r"`(from shardmill\S* import [\w, ]+)`", page.read_text())
    for node in (node for program in programs for node in ast.walk(ast.parse(program))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "shardmill":
            used.update(f"{node.module}.{alias.name}" for alias in node.names)
    assert "shardmill.loaders.ShardLoader" in used
    assert used - public == set()
