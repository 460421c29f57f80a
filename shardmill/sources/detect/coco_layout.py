"""Which JSON files are COCO's or Karpathy's, and which folder holds the images of each."""

import re
from collections import Counter, defaultdict
from posixpath import basename, dirname, join, splitext
from typing import NamedTuple

from shardmill.samples.codes import some
from shardmill.sources.detect.readings import Options, Reading, Survey, ends
from shardmill.sources.files.entries import Entry
from shardmill.sources.folders import lineage
from shardmill.sources.names import match_names, stem_of
from shardmill.sources.readers.coco import read_coco
from shardmill.sources.splits import UNASSIGNED, split_in_path, split_of, splits_of_files

_MOST_PEEKS = 200
_PROBES = 200
_UNANNOTATED = ("val", "test", "unlabeled")
_TASK = re.compile(r"^(instances|person_keypoints|captions|stuff)_")


class _Subset(NamedTuple):
    """Files about the same images."""

    name: str
    documents: list[str]
    split: str | None
    home: str
    images: set[str]
    annotated: bool
    other_homes: tuple[str, ...] = ()  # that fit as well


def annotation_kind(entry: Entry) -> str | None:
    text = ends(entry)
    if b'"sentences"' in text and b'"images"' in text:
        return "karpathy"
    listed = re.search(rb'"(images|categories)"\s*:\s*\[', text)
    return (
        "coco"
        if listed and (b'"image_id"' in text or (b'"file_name"' in text and b'"categories"' in text))
        else None
    )


def json_readings(survey: Survey) -> list[Reading]:
    if not (documents := survey.named(r"\.json$")):
        return []
    stems = set(map(stem_of, map(basename, survey.image_list)))
    documents = [key for key in documents if stem_of(basename(key)[:-5]) not in stems]
    documents = sorted(documents, key=lambda key: key.count("/"))[:_MOST_PEEKS]
    kinds = {key: annotation_kind(survey.tree.entry(key)) for key in documents}
    readings = [
        Reading(
            [{"kind": "karpathy", "uri": survey.uri, "annotations": survey.at(key)}],
            {key},
            2 * len(survey.images),
        )
        for key in kinds
        if kinds[key] == "karpathy"
    ]
    return _coco(survey, [key for key in kinds if kinds[key] == "coco"]) + readings


def _coco(survey: Survey, documents: list[str]) -> list[Reading]:
    groups = defaultdict(list)
    # Instances come first, since the first file's categories number the classes.
    for key in sorted(documents, key=lambda key: "instances" not in key):
        groups[f"{dirname(key)}/{_TASK.sub('', splitext(basename(key))[0])}"].append(key)
    by_name = defaultdict(list)
    for key in survey.image_list if groups else ():
        by_name[basename(key)].append(key)
    subsets = [_subset(name, groups[name], by_name, survey) for name in sorted(groups)]
    chosen: list[_Subset] = []
    rivals: list[_Subset] = []
    used: set[str] = set()
    taken: set[str] = set()
    for subset in sorted(subsets, key=_precedence):
        if 2 * len(subset.images & taken) < len(subset.images):
            chosen.append(subset)
            taken |= subset.images
        elif subset.images and not _adds_nothing(subset, chosen):
            rivals.append(subset)
            continue
        used.update(subset.documents)  # COCO's annotations come in one zip, and people fetch only some images
    if not chosen:
        return [Reading(_sources(subsets, survey), used, 0)] if subsets else []
    if not any(subset.annotated or subset.split != split_in_path(subset.home) for subset in chosen):
        return [Reading([{"kind": "folder", "uri": survey.uri}], used, len(survey.images) + len(used))]
    sources = _sources(sorted(chosen, key=lambda subset: subset.name), survey)
    covered = 0
    for folder, count in _unlisted_folders(survey, taken, chosen).items():
        split = split_of(basename(folder)) if any(subset.split for subset in chosen) else None
        covered += count * (split in _UNANNOTATED)
        split = split if split in _UNANNOTATED else UNASSIGNED
        sources.append({"kind": "folder", "uri": survey.at(folder), "name": folder, "split": split})
    reading = Reading(sources, used, 2 * len(taken) + covered + len(used))
    for subset in chosen:
        if subset.other_homes:
            reading.doubt = (
                f"{subset.documents[0]} fits the images of {some([subset.home, *subset.other_homes])} alike"
            )
            reading.instead = [_sources([subset._replace(home=subset.other_homes[0])], survey)]
    return [reading, *(Reading(_sources([rival], survey), set(rival.documents), 0) for rival in rivals)]


def _precedence(subset: _Subset) -> tuple[bool, bool, bool, int, int]:
    return (
        _is_astray(subset),
        "trainval" in subset.name.lower(),
        not subset.split,
        -len(subset.images),
        len(subset.name),
    )


def _is_astray(subset: _Subset) -> bool:
    return bool(subset.split and split_in_path(subset.home) not in (None, subset.split))


def _adds_nothing(subset: _Subset, chosen: list[_Subset]) -> bool:
    """A file of all splits beside a file for each, or one about absent images named as others are."""
    overlapped = sum(not subset.images.isdisjoint(other.images) for other in chosen)
    return overlapped > 1 or (_is_astray(subset) and subset.split == "test")


def _subset(name: str, documents: list[str], by_name: dict[str, list[str]], survey: Survey) -> _Subset:
    found = read_coco([survey.tree.entry(key) for key in documents], survey.opener)
    paths = [path.replace("\\", "/").removeprefix("./") for path in found.samples["key"].to_pylist()]
    split, annotated = split_in_path(name), bool(found.classes) or "captions" in found.samples.column_names
    paths_here = [path for path in paths if basename(path) in by_name]
    homes = Counter(
        key[: -len(path) - 1]
        for path in paths_here[:: len(paths_here) // _PROBES + 1]
        for key in by_name[basename(path)]
        if f"/{key}".endswith(f"/{path}")
    )
    words = set(name.lower().split("/"))

    def fit(home: str) -> tuple[bool, int, bool, int, bool]:
        own = split_in_path(home)
        shared = len(words & set(home.lower().split("/")))
        return (
            not (split and own and own != split),
            homes[home],
            own == split,
            shared,
            "image" in home.lower(),
        )

    if homes:
        home = max(sorted(homes), key=fit)
        images = {key for path in paths_here if (key := join(home, path)) in by_name[basename(path)]}
        if 2 * len(images) >= len(paths_here):
            others = tuple(other for other in sorted(homes) if other != home and fit(other) == fit(home))
            return _Subset(name, documents, split or split_in_path(home), home, images, annotated, others)
    # No path leads there. Splits may reuse names, so the file's own split is tried first.
    near = [folder for folder in survey.image_folders if split and split_in_path(folder) == split]
    home = near[0] if len(near) == 1 else ""
    known = [key for key in survey.image_list if key.startswith(join(home, ""))]
    return _Subset(
        name, documents, split, home, {known[at] for at in match_names(paths, known) if at >= 0}, annotated
    )


def _sources(subsets: list[_Subset], survey: Survey) -> list[Options]:
    sources: list[Options] = []
    apart = splits_of_files(subset.name for subset in subsets)
    subsets = [subset._replace(split=apart[subset.name] or subset.split) for subset in subsets]
    for at, subset in enumerate(subsets):
        source: Options = {
            "kind": "coco",
            "uri": survey.at(subset.home),
            "annotations": list(map(survey.at, subset.documents)),
        }
        if len(subsets) == 1:
            # The name keeps the ids that a lone file has without its split.
            source |= {"name": "coco", "split": subset.split} if subset.split in ("val", "test") else {}
        elif not subset.split:
            source |= {"name": subset.name} | (
                {"split": UNASSIGNED} if any(one.split for one in subsets) else {}
            )
        else:
            clash = any(one.split == subset.split and _names(one) & _names(subset) for one in subsets[:at])
            source |= {"split": subset.split} | ({"name": subset.name} if clash else {})
        sources.append(source)
    return sources


def _names(subset: _Subset) -> set[str]:
    return {key[len(subset.home) :] for key in subset.images}


def _unlisted_folders(survey: Survey, taken: set[str], subsets: list[_Subset]) -> Counter[str]:
    """The outermost folders, such as test2017, of which no file says anything, with their counts of images.

    Listing counts those inside a source's folder by itself, so only splits are taken from there.
    """
    touched = {above for folder in set(map(dirname, taken)) for above in lineage(folder)}
    found: Counter[str] = Counter()
    for folder, count in Counter(map(dirname, survey.image_list)).items():
        if top := next((above for above in lineage(folder) if above not in touched), None):
            inside = any(top.startswith(join(subset.home, "")) for subset in subsets)
            found[top] += count * (not inside or split_of(basename(top)) in _UNANNOTATED)
    return +found
