"""The public surface as docs/api.md lists it, and as the code has it.

Each is a dict from a name to what callers rely on, such as a signature.
"""

import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "api.md"

_TAGS = ("kind", "format")
_PROTOCOLS = {"__len__", "__iter__", "__next__", "__getitem__", "__call__"}
# Only shardmill makes these, or their arguments are the recipe's keys.
_NO_SIGNATURE = {"RunResult", "Neighbors", "Recipe", "ShardmillError", "InputError", "DamagedError"}
_NO_SIGNATURE |= {"Model", "Samples", "SourcePlugin", "FormatPlugin"}
# Classes that callers are handed but don't import, by the package that holds them.
_HANDED_OUT = {
    "shardmill": ["dataset:Dataset", "steps.batch:Batch"],
    "shardmill.compat.icgan": ["dataset:InstanceDataset"],
    "shardmill.compat.detection": ["outlines:Polygons", "outlines:Keypoints", "catalog:ConcatDataset"],
}


def differences(listed, actual):
    return [
        *(f"{name} is gone" for name in listed if name not in actual),
        *(
            f"{name} changed from {listed[name]!r} to {actual[name]!r}"
            for name in listed
            if actual.get(name, listed[name]) != listed[name]
        ),
        *(f"{name} is not listed: {actual[name]!r}" for name in actual if name not in listed),
    ]


def rows(page, heading):
    """The cells of each table row under a `##` heading, after the nearest `###` heading's text."""
    section = re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", page, re.M | re.S)[1]
    title = ""
    for line in re.sub(r"^\|.*\n\| ---.*\n", "", section, flags=re.M).splitlines():
        if line.startswith("### "):
            title = line[4:].strip("`")
        elif line.startswith("|"):
            yield title, *line.strip("|").split("|")


def spans(cell):
    return re.findall(r"`([^`]+)`", cell)


def listed_names(page, heading):
    """For a table whose first column names things, and whose second has the names in each."""
    return {
        f"{owner}: {name}": ""
        for _, owners, names, *_ in rows(page, heading)
        for owner in spans(owners)
        for name in spans(names)
    }


def listed_python(page):
    found = {}
    for module, head, members in rows(page, "Python"):
        name, signature = _name_and_signature(spans(head)[0])
        found[f"{module}.{name}"] = signature
        for member, signature in map(_name_and_signature, spans(members)):
            found[f"{module}.{name}.{member}"] = signature
    return found


def _name_and_signature(text):
    name, bracket, rest = text.partition("(")
    return name, bracket and f"({ast.unparse(ast.parse(f'def f({rest}: ...').body[0].args)})"


def actual_python():
    """A package's exports, and those of their members that the page lists. The others are private."""
    import shardmill

    modules = ["shardmill", *(f"shardmill.{name}" for name in shardmill._PUBLIC_MODULES if name != "compat")]
    modules += [f"shardmill.compat.{page.stem}" for page in sorted(PAGE.parent.glob("compat/*.md"))]
    found, members = {"shardmill.__version__": ""} if shardmill.__version__ else {}, {}
    for path in modules:
        module = importlib.import_module(path)
        for name in _exported(module):
            thing = getattr(module, name)
            found[f"{path}.{name}"] = (
                signature_of(thing) if callable(thing) and name not in _NO_SIGNATURE else ""
            )
            if not inspect.isfunction(thing):
                members |= _members(f"{path}.{name}", thing if inspect.isclass(thing) else type(thing))
        for place in _HANDED_OUT.get(path, ()):
            kind = pkgutil.resolve_name(f"{path}.{place}")
            found[f"{path}.{kind.__name__}"] = ""
            members |= _members(f"{path}.{kind.__name__}", kind)
    return found | {name: members[name] for name in listed_python(PAGE.read_text()) if name in members}


def _exported(module):
    own = [
        name for name, thing in vars(module).items() if getattr(thing, "__module__", "") == module.__name__
    ]
    return getattr(module, "__all__", [name for name in own if not name.startswith("_")])


def signature_of(function, *, bound=False):
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _members(path, kind):
    """What shardmill's own classes define. It reads their source for the attributes that methods set."""
    found = {}
    for base in reversed([base for base in kind.__mro__ if base.__module__.startswith("shardmill.")]):
        tree = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                found |= {node.attr: ""} if ast.unparse(node.value) == "self" else {}
        for node in tree.body:
            if isinstance(node, ast.FunctionDef):
                is_called = node.name not in _PROTOCOLS and inspect.isfunction(vars(base)[node.name])
                found[node.name] = signature_of(vars(base)[node.name], bound=True) if is_called else ""
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                found[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = ""
    return {f"{path}.{name}": signature for name, signature in found.items()}


def listed_commands(page):
    found = {}
    for _, usage, flags in rows(page, "Commands"):
        for text in spans(usage):
            command, positionals = re.fullmatch(r"([a-z ]+?)((?: [^a-z]+)?)", text).groups()
            found |= {command: positionals.strip()} | _items(command, flags)
    return found


def _items(owner, cell):
    """A bold item is required, and what follows a space says which values it takes."""
    items = re.findall(r"(\*\*)?`([^` ]+) ?([^`]*)`", cell)
    return {f"{owner} {name}": _terms(bool(bold), values) for bold, name, values in items}


def _terms(required, values):
    return f"{'required' if required else 'optional'} {values}".strip()


def actual_commands(app=None, path=()):
    from shardmill.cli.app import app as root

    app, found = app or root, {}
    for name in (name for name in app if not name.startswith("-")):
        command, positionals = " ".join([*path, name]), []
        if app[name].default_command is None:
            found |= actual_commands(app[name], (*path, name))
            continue
        with root.app_stack([*path, name]):
            arguments = app[name].assemble_argument_collection()
        for argument in arguments:
            if argument.index is not None:
                word = argument.field_info.name.upper() + "…" * argument.is_var_positional()
                positionals.append(word if argument.required or argument.is_var_positional() else f"[{word}]")
            if not (argument.is_positional_only() or argument.is_var_positional()):
                values = "" if argument.is_flag() else "/".join(argument.get_choices() or ["X"])
                found |= {f"{command} {flag}": _terms(argument.required, values) for flag in argument.names}
        found[command] = " ".join(positionals)
    return found


def listed_keys(page):
    found = {}
    for _, places, keys in rows(page, "Recipe keys"):
        for place in spans(places):
            found |= {place: ""} | _items(place, keys)
    return found


def actual_keys():
    from shardmill.recipe import Recipe

    schema = Recipe.model_json_schema()
    found = {}

    def choices(field):
        inner = [*field.get("anyOf", ()), *field.get("oneOf", ()), *filter(None, [field.get("items")])]
        return [each for one in inner for each in choices(one)] or [field]

    def describe(place, model):
        found[place] = ""
        for key, field in model["properties"].items():
            if key in _TAGS:
                continue
            values = field.get("const") or "/".join(
                value for each in choices(field) for value in each.get("enum", ())
            )
            found[f"{place} {key}"] = _terms(key in model.get("required", ()), values)
            for name in (each["$ref"].rsplit("/", 1)[1] for each in choices(field) if "$ref" in each):
                inner = schema["$defs"][name]
                tags = [f"{tag}: {of['const']}" for tag, of in inner["properties"].items() if tag in _TAGS]
                where = tags[0] if tags else key if place == "recipe" else f"{place}.{key}"
                describe(where, inner)

    describe("recipe", schema)
    return found
