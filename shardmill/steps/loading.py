"""From a recipe's step to its function, as its file is now."""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from shardmill.errors import InputError
from shardmill.recipe.steps import Step
from shardmill.steps.code import code_digest, is_installed, module_sources
from shardmill.steps.marking import MARK
from shardmill.steps.options import typed_options
from shardmill.store.keys import key_of
from shardmill.store.objects import file_sha256

_importing = threading.RLock()
# The folder that was last left on the path, since a function may import its neighbours when it is called.
_left_on_path: list[str] = []


@dataclass(frozen=True)
class LoadedStep:
    """`key` changes with the code, the options and the files that they name."""

    name: str
    function: Callable[..., Any]
    options: dict[str, Any]
    key: str


def load_step(step: Step) -> LoadedStep:
    with _importing:
        module = _imported(step)
        function = _marked(step, module)
        home = sys.modules.get(function.__module__)
        # A long-lived process may hold code that has been edited since. A script or notebook stays as it is.
        if function.__module__ != "__main__" and getattr(function, MARK) != code_digest(home, function):
            _unload(module, home)
            function = _marked(step, _imported(step))
    options = typed_options(step.use, function, step.options)
    named = [file_sha256(Path(each)) for each in options.values() if _is_file(each)]
    name = step.use.partition(":")[2]
    return LoadedStep(step.use, function, options, key_of(name, getattr(function, MARK), step.options, named))


def _is_file(value: Any) -> bool:
    return isinstance(value, str | Path) and os.path.isfile(value)


def _unload(*modules: ModuleType | None) -> None:
    for module in filter(None, modules):
        for name in {module.__name__, *module_sources(module)}:
            sys.modules.pop(name, None)


def _imported(step: Step) -> ModuleType:
    name = step.use.partition(":")[0]
    top = name.partition(".")[0]
    importlib.invalidate_caches()
    is_own = step.folder and top not in ("shardmill", "__main__")
    beside = PathFinder.find_spec(top, [step.folder or ""]) if is_own else None
    # A folder without __init__.py may be data that happens to have the name of an installed package.
    if beside and beside.origin:
        _make_room(step, top, Path(beside.origin))
    search, skips_bytecode = [each for each in sys.path if each not in _left_on_path], sys.dont_write_bytecode
    # Cached bytecode is judged by the second and the size, so it can outlive a quick edit.
    sys.path[:], sys.dont_write_bytecode = [step.folder, *search] if beside and step.folder else search, True
    try:
        return importlib.import_module(name)
    except Exception as error:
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


def _make_room(step: Step, top: str, origin: Path) -> None:
    """Another recipe's module of the same name gives way. A library's can't."""
    if (other := sys.modules.get(top)) is None or (file := getattr(other, "__file__", None)) == str(origin):
        return
    if top in sys.stdlib_module_names or (file and is_installed(Path(file))):
        raise InputError(f"The step {step.use}: a library has the name {top}; rename {origin}.")
    _unload(*(module for name, module in list(sys.modules.items()) if name.partition(".")[0] == top))


def _marked(step: Step, module: ModuleType) -> Callable[..., Any]:
    marked: dict[str, Callable[..., Any]] = {
        name: each for name, each in vars(module).items() if MARK in getattr(each, "__dict__", ())
    }
    if (name := step.use.partition(":")[2]) not in marked:
        problem = "is not marked with @shardmill.step" if name in vars(module) else "is not there"
        steps = ", ".join(marked) or "none"
        raise InputError(f"The step {step.use} {problem}; the steps of {module.__name__} are: {steps}.")
    return marked[name]
