"""What counts as a step's code: its module, and the modules of the same project that it imports."""

import ast
import hashlib
import inspect
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_LIBRARIES = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}


def is_installed(path: Path) -> bool:
    return not _LIBRARIES.isdisjoint(path.parents) or "site-packages" in path.parts


def code_digest(module: ModuleType | None, function: Callable[..., Any]) -> str:
    if module and (sources := module_sources(module)):
        texts = [name.encode() + b"\0" + text for name, text in sorted(sources.items())]
    else:
        texts = [text.encode() for text in _notebook_code(inspect.unwrap(function), set())]
    return hashlib.sha256(b"\0".join(texts)).hexdigest()


def module_sources(module: ModuleType) -> dict[str, bytes]:
    """The source of each module by name, as it is on disk now. A notebook has none."""
    file = Path(getattr(module, "__file__", None) or "")
    if not file.is_file():
        return {}
    steps = module.__name__.split(".")
    root = file.parents[min(len(steps) - (file.stem != "__init__"), len(file.parents) - 1)]
    found, waiting = {}, [(module.__name__, file)]
    while waiting:
        name, path = waiting.pop()
        if name in found:
            continue
        found[name] = path.read_bytes()
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        for imported in _imports(found[name], package) if path.suffix == ".py" else ():
            top = imported.partition(".")[0]
            # An upgrade of a library does not run every step again.
            if top == steps[0] or not (top == "shardmill" or is_installed(file)):
                base = root.joinpath(*imported.split("."))
                places = (base / "__init__.py", base.with_suffix(".py"))
                waiting += [(imported, place) for place in places if place.is_file()]
    return found


def _imports(source: bytes, package: str) -> Iterator[str]:
    """Every name that may be a module, those that a function imports too, with the packages above it."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start: list[str] = []
            if isinstance(node, ast.ImportFrom):
                above = package.split(".") if node.level and package else []
                start = [*above[: len(above) - node.level + 1], *filter(None, (node.module or "").split("."))]
            for alias in node.names:
                steps = [*start, *alias.name.split(".")]
                yield from (".".join(steps[:end]) for end in range(1, len(steps) + 1))


def _notebook_code(function: Any, seen: set[str]) -> Iterator[str]:
    """The function, and the notebook's functions, classes and constants that it names."""
    yield repr((function.__defaults__, function.__kwdefaults__))
    for code in _nested(function.__code__):
        yield repr((code.co_code, code.co_names, [c for c in code.co_consts if not isinstance(c, CodeType)]))
        for name in code.co_names:
            if name in seen or name not in function.__globals__:
                continue
            seen.add(name)
            value = function.__globals__[name]
            if isinstance(value, str | int | float | tuple | list | dict):
                yield repr(value)
            elif getattr(value, "__module__", None) == function.__module__:
                members = vars(value).values() if isinstance(value, type) else [inspect.unwrap(value)]
                for member in filter(inspect.isfunction, members):
                    yield from _notebook_code(member, seen)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
