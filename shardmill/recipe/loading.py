"""From YAML, a mapping and `--set` overrides to a recipe whose paths are all absolute."""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import yaml
from pydantic import ValidationError

from shardmill.errors import InputError
from shardmill.recipe.base import Anchor
from shardmill.recipe.messages import explain, shortened
from shardmill.recipe.model import Recipe
from shardmill.store import files
from shardmill.store.objects import open_store

_MOST_STEPS = 16
# What aliases may repeat, in characters.
_MOST_REPEATED = 1_000_000


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the model to convert, so that classes named 007 or no keep their names."""

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases of aliases spell gigabytes in a few lines. One inside itself ends as a RecursionError."""

        @functools.cache
        def size(node: yaml.Node) -> int:
            if isinstance(node, yaml.ScalarNode):
                return 1 + len(node.value)
            inner = itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            return 1 + sum(map(size, inner))

        if size(node) > 2 * self.index + _MOST_REPEATED:
            raise yaml.MarkedYAMLError(problem="its aliases repeat too much")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(keys)) < len(keys):
            twice = Counter(keys).most_common(1)[0][0]
            raise yaml.MarkedYAMLError(problem=f"{twice} is given twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_recipe(uri: str, overrides: Sequence[str] = (), store: str | None = None) -> Recipe:
    uri = files.absolute(uri)
    return parse_recipe(files.read_text(uri), uri, overrides, store)


def parse_recipe(text: str, uri: str, overrides: Sequence[str], store: str | None) -> Recipe:
    """The recipe in the text of the file at an absolute `uri`."""
    given = _parse(text, uri)
    if not isinstance(given, dict):
        raise InputError(
            f"{uri} is not a recipe, which needs a name and sources; `shardmill init` writes one."
        )
    return make_recipe(given, overrides, store, origin=uri)


def make_recipe(
    given: Mapping[str, Any],
    overrides: Sequence[str] = (),
    store: str | None = None,
    origin: str | None = None,
) -> Recipe:
    """Validate a recipe, and settle its store. `origin` is the file that it came from."""
    document: Any = dict(given)
    typed: set[str] = set()
    for override in overrides:
        key, equals, text = override.partition("=")
        steps = key.strip().split(".")
        if not equals or not key.strip() or len(steps) > _MOST_STEPS:
            raise InputError(
                f"--set {shortened(override)} needs the form dotted.key=value, such as select.per_class=100."
            )
        key = shortened(key)
        structured = text.lstrip().startswith(("[", "{", '"', "'")) or text.strip() in ("", "null", "~")
        value = _parse(text, f"--set {key}") if structured else text.strip()
        document = _with_value(document, steps, value, key)
        typed.update(_texts_in(value))
    try:
        anchor = Anchor(origin and origin.rsplit("/", 1)[0], frozenset(typed))
        recipe = Recipe.model_validate(document, context=anchor)
    except ValidationError as error:
        problem = f"{origin or 'The recipe'}: {explain(error)}"
        raise InputError(problem if problem.endswith("?") else f"{problem}.") from None
    recipe.store = open_store(store or recipe.store).url
    # It travels to the flow, and into the manifest, as JSON.
    texts = _texts_in(recipe.model_dump())
    if odd := next((text for text in texts if text.encode(errors="replace").decode() != text), None):
        raise InputError(
            f"{origin or 'The recipe'}: {shortened(ascii(odd))} is not valid text; retype or rename it."
        )
    return recipe


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        if (space := text.find(":\xa0")) >= 0:  # YAML's own message blames the next line
            number = text.count("\n", 0, space) + 1
            raise InputError(
                f"{origin}, line {number} has a no-break space after its colon; retype it."
            ) from None
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line} is not valid YAML: {shortened(str(error.problem))}.") from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply, or has an alias inside itself.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
        problem = shortened(str(error).partition("\n")[0])
        raise InputError(f"{origin} is not valid YAML: {problem}.") from None


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in itertools.chain(value, value.values()) if isinstance(value, dict) else value:
            yield from _texts_in(inner)
    else:
        yield str(value)


def _with_value(node: Any, steps: list[str], value: Any, key: str) -> Any:
    if not steps:
        return value
    step, rest = steps[0], steps[1:]
    if isinstance(node, list):
        if not step.isdecimal() or len(step) > 9 or int(step) > len(node):
            raise InputError(f"--set {key}: {step[:80]!r} must be a place in a list, from 0 to {len(node)}.")
        place = int(step)
        old = node[place] if place < len(node) else None
        return [*node[:place], _with_value(old, rest, value, key), *node[place + 1 :]]
    if node is None and step.isdecimal():
        return _with_value([], steps, value, key)
    node = node if isinstance(node, dict) else {}
    if value is None and not rest and step in node:
        return {name: inner for name, inner in node.items() if name != step}
    inner = node.get(
        step, [{"format": "webdataset"}] if key.startswith("outputs.") and step == "outputs" else None
    )
    return {**node, step: _with_value(inner, rest, value, key)}
