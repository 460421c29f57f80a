"""Which of a Hugging Face repository's files make a configuration, and the split of each."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from posixpath import basename, dirname, join, normpath
from typing import Any, Literal

from shardmill.errors import InputError
from shardmill.samples.codes import some
from shardmill.samples.schema import TRAIN
from shardmill.sources.files.images import IMAGE_NAME
from shardmill.sources.files.trees import is_litter
from shardmill.sources.readers.hub_files import Repository
from shardmill.sources.splits import name_splits, split_in_path, split_name, split_of

# The hub's conversion stops at 5 GB, and then puts this before the split's name.
PARTIAL = "partial-"
Kind = Literal["parquet", "webdataset", "images", "archives"]

_KINDS: dict[Kind, re.Pattern[str]] = {
    "parquet": re.compile(r"(?i)(^|/)(?!metadata\.parquet)[^_/][^/]*\.parquet$"),
    "webdataset": re.compile(r"(?i)\.tar$"),
    "images": re.compile(f"(?i){IMAGE_NAME}"),
    "archives": re.compile(r"(?i)\.(zip|tgz|tar\.gz)$"),
}
_is_other_data = re.compile(r"(?i)(^|/)(?!metadata\.)[^/]*\.(arrow|csv|tsv|jsonl|zip|tgz|tar\.gz)$").search
_is_metadata = re.compile(r"(^|/)metadata\.(csv|jsonl|parquet)$").search
_numbered_part = re.compile(r"(?:^|/)([\w.]+)-\d{5}-of-\d{5}[^/]*$").search
_converted_part = re.compile(r"(?:^|/)([^/]+?)(?:-part\d+)?/\d{4,}\.parquet$").search
# So few pictures beside tars or tables illustrate the card.
_MOST_FIGURES = 20


@dataclass
class Selection:
    kind: Kind | None  # None where the repository holds nothing that can be read
    splits: dict[str, str | None]  # by data file; None where only the files' reader can tell
    beside: list[str]  # metadata and captions


def select_files(repository: Repository, config: str | None) -> Selection:
    paths = sorted(path for path in repository.files if not any(map(is_litter, path.split("/"))))
    declared = None if repository.converted else _declared(repository, config)
    folder, patterns = declared or ("", {})
    words: dict[str, str | None] = {path: None for path in paths if path.startswith(folder)}
    if patterns:
        # A file that two splits name is kept out of training.
        words = {
            path: split
            for split in sorted(patterns, key=lambda split: split != TRAIN)
            for pattern in patterns[split]
            for path in paths
            if _matches(path.split("/"), normpath(join(folder, pattern)).split("/"))
        }
    if (kind := _kind(list(words))) is None:
        return Selection(None, {}, [])
    chosen = list(filter(_KINDS[kind].search, words))
    if kind == "parquet" and not declared:
        chosen = _of_config(chosen, repository.name, config)
    elif config not in (None, "default") and not declared:
        raise InputError(f"{repository.name} has no configurations; remove config.")
    if patterns:
        own = {path: words[path] for path in chosen}
    else:
        # An image's name, or its class, may hold a split's word by chance.
        inner = {path: path.removeprefix(folder) for path in chosen}
        own = {
            path: None if kind == "images" else _word(inner[path], repository.converted) for path in chosen
        }
    names = name_splits(set(filter(None, own.values())))
    splits = {path: word and (word if _is_exact(word, path) else names[word]) for path, word in own.items()}
    above = {
        "/".join(parts[:end])
        for parts in (one.split("/") for one in set(map(dirname, chosen)))
        for end in range(len(parts) + 1)
    }
    stems = {path.rpartition(".")[0] for path in chosen}
    beside = [
        path
        for path in paths
        if (_is_metadata(path) and dirname(path) in above)
        or (path.endswith((".txt", ".json")) and path.rpartition(".")[0] in stems)
    ]
    return Selection(kind, splits, beside if kind in ("images", "archives") else [])


def _kind(paths: list[str]) -> Kind | None:
    counts = {kind: sum(map(bool, map(pattern.search, paths))) for kind, pattern in _KINDS.items()}
    if counts["images"] > _MOST_FIGURES:
        counts["webdataset"] = counts["webdataset"] if counts["webdataset"] > counts["images"] else 0
    elif counts["images"] <= sum(map(bool, map(_is_other_data, paths))) * _MOST_FIGURES:
        counts["images"] = counts["images"] if any(map(_is_metadata, paths)) and not counts["archives"] else 0
    return next((kind for kind in _KINDS if counts[kind]), None)


def _declared(repository: Repository, config: str | None) -> tuple[str, dict[str, list[str]]] | None:
    """From the card's `configs`: the configuration's folder, and the patterns of each of its splits."""
    listed = repository.card.get("configs")
    listed = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
    if not (configs := {str(one.get("config_name", "default")): one for one in listed}):
        return None
    defaults = (name for name in configs if str(configs[name].get("default")).lower() == "true")
    wanted = config or next(defaults, next(iter(configs)) if len(configs) == 1 else "default")
    if wanted not in configs:
        raise _no_such_config(repository.name, list(configs))
    folder = normpath(str(configs[wanted].get("data_dir") or "."))
    given: Any = configs[wanted].get("data_files") or {}
    if isinstance(given, list) and all(isinstance(one, dict) for one in given):
        given = {one.get("split"): one.get("path") for one in given}
    patterns = {
        split: own if isinstance(own, list) else [own]
        for split, own in (given if isinstance(given, dict) else {TRAIN: given}).items()
    }
    if not all(isinstance(one, str) for split, own in patterns.items() for one in (split, *own)):
        raise InputError(
            f"The card of {repository.name} has data_files that are not splits with paths; correct its "
            "README.md."
        )
    return "" if folder == "." else f"{folder}/", patterns


def _matches(path: list[str], pattern: list[str]) -> bool:
    """As a glob: `*` stays within one name, and `**` spans any number of them."""
    ends = {0}
    for part in pattern:
        if part == "**":
            ends = set(range(min(ends), len(path) + 1))
        else:
            ends = {end + 1 for end in ends if end < len(path) and fnmatchcase(path[end], part)}
        if not ends:
            return False
    return len(path) in ends


def _word(path: str, converted: bool) -> str | None:
    """The repository's own word for a file's split."""
    if match := _numbered_part(path):
        # In val/data-00000-of-00001.parquet, the folder says more.
        return match[1] if split_in_path(match[1]) or not split_in_path(path) else split_in_path(path)
    if (match := _converted_part(path)) and (converted or path.count("/") == 2 or PARTIAL in match[1]):
        return match[1] if converted or PARTIAL in match[1] else _named(path) or match[1]
    return _named(path)


def _named(path: str) -> str | None:
    names = [*path.split("/")[:-1], re.sub(r"[-_.]\d+.*|\..*", "", basename(path))]
    return next(filter(split_of, reversed(names)), None) or split_in_path(path)


def _is_exact(word: str, path: str) -> bool:
    """A split that `push_to_hub` named keeps its name, and so its samples keep their ids."""
    return word.startswith(PARTIAL) or bool(
        (match := _numbered_part(path)) and split_name(match[1]) == split_name(word)
    )


def _of_config(paths: list[str], name: str, config: str | None) -> list[str]:
    """Without a card, a dataset's configurations are its top folders, unless those are its splits."""
    tops = {path: path.partition("/")[0] if "/" in path else "" for path in paths}
    configs = {
        path: "default" if top in ("", "data") or (split_in_path(top) and not _has_split_below(path)) else top
        for path, top in tops.items()
    }
    names = sorted(set(configs.values()))
    wanted = config or (names[0] if len(names) == 1 else "default")
    if wanted not in names:
        raise _no_such_config(name, names)
    return [path for path in paths if configs[path] == wanted]


def _has_split_below(path: str) -> bool:
    """As in extra/train/0000.parquet, whose first folder is a configuration."""
    top, *below = path.split("/")
    return len(below) == 2 and split_of(below[0].removeprefix(PARTIAL)) not in (None, split_in_path(top))


def _no_such_config(name: str, configs: list[str]) -> InputError:
    return InputError(f"{name} has the configurations {some(configs, 12)}; name one as config.")
