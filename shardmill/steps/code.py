"""What counts as a step's code: its module, and the modules of the same project that it imports."""

import ast
import hashlib
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_LIBRARIES = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}


def is_installed(path: Path) -> bool:
    return not _LIBRARIES.isdisjoint(path.parents) or "site-packages" in path.parts


def code_digest(module: ModuleType | None) -> str | None:
    if not (module and (files := module_files(module))):
        return None
    texts = [name.encode() + b"\0" + path.read_bytes() for name, path in sorted(files.items())]
    return hashlib.sha256(b"\0".join(texts)).hexdigest()


def module_files(module: ModuleType) -> dict[str, Path]:
    """A notebook has none."""
    file = Path(getattr(module, "__file__", None) or "")
    # Under `python -m`, only the spec has the name of the package.
    return project_files(getattr(module.__spec__, "name", module.__name__), file) if file.is_file() else {}


def project_files(module: str, file: Path) -> dict[str, Path]:
    """The file of a module and of those that it imports from its project, by name."""
    steps = module.split(".")
    root = file.parents[min(len(steps) - (file.stem != "__init__"), len(file.parents) - 1)]
    found, waiting = {}, [(module, file)]
    while waiting:
        name, path = waiting.pop()
        if name in found:
            continue
        found[name] = path
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        for imported in _imports(path.read_bytes(), package) if path.suffix == ".py" else ():
            top = imported.partition(".")[0]
            # An upgrade of a library does not run every step again.
            if top != "shardmill" and (top == steps[0] or not is_installed(file)):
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
