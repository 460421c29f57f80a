"""From a recipe's step to its function, as its file is now."""

import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from shardmill.embed import check_model
from shardmill.errors import InputError
from shardmill.recipe.steps import Step
from shardmill.steps.code import code_digest, is_installed, module_files, project_files
from shardmill.steps.marking import MARK
from shardmill.steps.models import Model
from shardmill.steps.notebooks import notebook_digest
from shardmill.steps.options import typed_options
from shardmill.store.keys import key_of
from shardmill.store.objects import file_sha256

_importing = threading.RLock()
# The folder that was last left on the path, since a function may import its neighbours when it is called.
_left_on_path: list[str] = []
# The key that a notebook's step had before it ran, by the key that it had afterwards.
_earlier_keys: dict[str, str] = {}


@dataclass(frozen=True)
class LoadedStep:
    """`key` changes with the code, the options and the files and models that they name."""

    name: str
    function: Callable[..., Any]
    options: dict[str, Any]
    key: str
    in_notebook: bool


def load_step(step: Step) -> LoadedStep:
    with _importing:
        module = _imported(step)
        function = _marked(step, module)
        mark = getattr(function, MARK)
        home = sys.modules.get(mark.module)
        # A long-lived process may hold code that has been edited since. A script stays as it is.
        if mark.digest and mark.module != "__main__" and mark.digest != code_digest(home):
            _unload(module, home)
            function = _marked(step, _imported(step))
    options = typed_options(step.use, function, step.options, step.folder)
    digest, named = getattr(function, MARK).digest, list(_contents_named(options))
    key = key_of(step.use.partition(":")[2], digest or notebook_digest(function), step.options, named)
    return LoadedStep(step.use, function, options, _earlier_keys.get(key, key), digest is None)


def keep_key(step: Step, before: LoadedStep) -> None:
    """Call it after a step ran. What it did to a notebook's values, such as loading a model, is no edit."""
    if before.in_notebook:
        _earlier_keys[load_step(step).key] = before.key


def _contents_named(value: Any) -> Iterator[str]:
    """A hash for each file among the options, and the identity of each model."""
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _contents_named(each)
    elif isinstance(value, Model):
        check_model(value)
        yield value.identity
    elif isinstance(value, str | Path) and os.path.isfile(value):
        yield file_sha256(Path(value))


def _unload(*modules: ModuleType | None) -> None:
    for module in filter(None, modules):
        for name in {module.__name__, *module_files(module)}:
            sys.modules.pop(name, None)


def _imported(step: Step) -> ModuleType:
    name = step.use.partition(":")[0]
    top = name.partition(".")[0]
    importlib.invalidate_caches()
    is_own = step.folder and top not in ("shardmill", "__main__")
    beside = PathFinder.find_spec(top, [step.folder or ""]) if is_own else None
    # A folder without __init__.py may be data that happens to have the name of an installed package.
    if beside and beside.origin:
        _make_room(step, name, Path(beside.origin))
    search, skips_bytecode = [each for each in sys.path if each not in _left_on_path], sys.dont_write_bytecode
    # Cached bytecode is judged by the second and the size, so it can outlive a quick edit.
    sys.path[:], sys.dont_write_bytecode = [step.folder, *search] if beside and step.folder else search, True
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise InputError(
                f"The step {step.use}: there is no module {name}, installed or in {step.folder}; "
                "put it beside the recipe."
            ) from None
        problem = f"{type(error).__name__}: {error}"
        raise InputError(f"The step {step.use} can't be imported ({problem}).") from error
    finally:
        added = [each for each in sys.path if each not in search]
        _left_on_path[:] = [each for each in added if each == step.folder]
        sys.path[:], sys.dont_write_bytecode = [*search, *added], skips_bytecode


def _make_room(step: Step, name: str, origin: Path) -> None:
    """Another recipe's modules of the same names give way. A library's can't."""
    top = name.partition(".")[0]
    places = {top: origin}
    base = Path(step.folder or "", *name.split("."))
    for source in filter(Path.is_file, (base / "__init__.py", base.with_suffix(".py"))):
        places |= project_files(name, source)
    for each, path in places.items():
        file = getattr(sys.modules.get(each), "__file__", None)
        if (
            "." in each
            or each not in sys.modules
            or (file and os.path.realpath(file) == os.path.realpath(path))
        ):
            continue
        if each in sys.stdlib_module_names or (file and is_installed(Path(file))):
            raise InputError(f"The step {step.use}: a library has the name {each}; rename {path}.")
        # The step's own module too, which may hold what it imported from the other.
        for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] in (each, top)]:
            del sys.modules[loaded]


def _marked(step: Step, module: ModuleType) -> Callable[..., Any]:
    marked: dict[str, Callable[..., Any]] = {
        name: each for name, each in vars(module).items() if MARK in getattr(each, "__dict__", ())
    }
    if (name := step.use.partition(":")[2]) not in marked:
        problem = "is not marked with @shardmill.step" if name in vars(module) else "is not there"
        steps = ", ".join(marked) or "none"
        raise InputError(f"The step {step.use} {problem}; the steps of {module.__name__} are: {steps}.")
    return marked[name]
