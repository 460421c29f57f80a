"""Every reading of a tree that holds images."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from posixpath import basename, join

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples.codes import some
from shardmill.samples.schema import TRAIN
from shardmill.sources.detect.annotation_names import annotation_files
from shardmill.sources.detect.coco_layout import json_readings
from shardmill.sources.detect.mask_layout import find_twins
from shardmill.sources.detect.pair_layout import Pair, find_pair
from shardmill.sources.detect.readings import Options, Reading, Survey, choose, ends
from shardmill.sources.detect.table_layout import table_reading
from shardmill.sources.folders import Layout, lineage, read_layout
from shardmill.sources.names import AMBIGUOUS, NONE, stem_of
from shardmill.sources.readers.voc import IMAGE_SET, match_xml, voc_images
from shardmill.sources.readers.yolo_files import yolo_reading
from shardmill.sources.sidecars import METADATA, find_sidecars, is_paperwork, read_metadata
from shardmill.sources.splits import SPLIT_WORD, UNASSIGNED, split_in_path, split_name
from shardmill.sources.tables.guessing import holds_shapes
from shardmill.sources.tables.parsing import TABLE_SUFFIX

# A table stands in for a folder only if it names this share of its images.
_LEAST_NAMED = 0.9
_MOST_TABLES = 200
_PEEKS = 4
_GEOMETRY = {"xmin", "x_min", "x1", "bbox", "box", "left", "x"}


def best_reading(survey: Survey) -> Reading:
    folder, images, layout = _folder(survey)
    readings, annotations = [], set(folder.used)
    if len(survey.others):
        annotations.update(annotation_files(survey, folder.used))
        readings = [*json_readings(survey), *_voc(survey, folder, images, layout), *_yolo(survey)]
        claimed = folder.used.union(*(reading.used for reading in readings))
        annotations.update(key for key in claimed if not is_paperwork(key))
        lists = annotations.intersection(survey.named(rf"{TABLE_SUFFIX}|\.(txt|lst|list|json)$")) - claimed
        if 0 < len(tables := sorted(lists.union(survey.named(METADATA)))) <= _MOST_TABLES:
            readings += _with_tables(survey, folder, images, read_layout(images, unwrap=True), tables)
    if not any(reading.sources[0]["kind"] == "folder" for reading in readings):
        readings.append(folder)
    best = choose(readings, sorted(annotations), survey.tree.source)
    if best.sources[0]["kind"] == "folder" and (wrapper := _wrapper(layout, best)):
        return best_reading(Survey(survey.at(wrapper), survey.tree.under(wrapper), survey.opener))
    return best


def _wrapper(layout: Layout, reading: Reading) -> str | None:
    """A lone folder that holds only other folders is no class."""
    label, *more = set(layout.labels)
    if more or not label or any(layout.splits):
        return None
    folder = join(min(layout.class_parents), label)
    inside = all(key.startswith(f"{folder}/") for key in reading.used)
    return folder if inside and folder not in layout.folders else None


def _folder(survey: Survey) -> tuple[Reading, pa.Array, Layout]:
    """The tree as a folder source, with its images other than masks."""
    images = survey.images
    source: Options = {"kind": "folder", "uri": survey.uri}
    reading = Reading([source], set(), len(images))
    if twins := find_twins(survey):
        first = twins[0]
        unclear = twins[first.are_masks :]
        if first.are_masks:
            source["masks"], images = first.option, images.filter(~first.chosen)
            reading.used = set(survey.images.filter(first.chosen).to_pylist())
        if unclear:
            names = some(sorted(survey.images.filter(unclear[0].chosen).to_pylist()), 3)
            reading.doubt = f"{names} may be masks, or other pictures of its samples, or samples"
            reading.instead = [[source | {"masks": unclear[0].option}]]
    layout = read_layout(images)
    _doubt_splits(reading, layout, survey)
    if not reading.doubt and (pair := find_pair(survey.tree, images, layout)):
        _doubt_pair(reading, layout, pair, survey)
    if len(survey.others):
        sidecars = find_sidecars(survey.tree, images, survey.others)
        reading.used |= (beside := sidecars.keys)
        if not sidecars.records.null_count:  # img2dataset repeats each folder's records in a table
            reading.used |= {f"{name}.parquet" for name in layout.folders} & {*survey.named(r"\.parquet$")}
        reading.score += len(beside)
    return reading, images, layout


def _doubt_splits(reading: Reading, layout: Layout, survey: Survey) -> None:
    (source,) = reading.sources
    named = set(map(split_name, filter(None, layout.splits)))
    if layout.doubtful:
        reading.doubt = f"{some(layout.doubtful, 3)} may be a class or a split"
        own = sorted(set(map(basename, layout.doubtful)))
        reading.instead = [
            _source_a_split(source, layout, survey) or [source | {"split_folders": own, "split": TRAIN}]
        ]
    elif named and TRAIN not in named and None in layout.splits:
        loose = sorted(
            folder or "." for folder, split in zip(layout.folders, layout.splits, strict=True) if not split
        )
        reading.doubt = f"it has no train split, and the images in {some(loose, 3)} are in none"
        reading.instead = [[source | {"split": TRAIN}]]


def _source_a_split(source: Options, layout: Layout, survey: Survey) -> list[Options]:
    """Where one folder lies beside those that may be splits, it is no class either, but the train split."""
    depth = layout.doubtful[0].count("/")
    places = sorted({"/".join(folder.split("/")[: depth + 1]) for folder in layout.folders})
    splits = [split_in_path(basename(place)) if place in layout.doubtful else TRAIN for place in places]
    nested = any(not place or place.count("/") < depth for place in places)
    if "masks" in source or nested or len(set(splits)) < len(places):
        return []
    return [
        source | {"uri": survey.at(place), "split": split}
        for place, split in zip(places, splits, strict=True)
    ]


def _doubt_pair(reading: Reading, layout: Layout, pair: Pair, survey: Survey) -> None:
    """Each side is offered alone if a source for each split holds all of it."""
    reading.doubt = (
        f"{' and '.join(pair.folders)} show the same scenes, as in {' and '.join(pair.example)}, so they may "
        "be no classes. A sample has one picture; to keep one side, name only its folders"
    )
    (source,) = reading.sources
    for side in map(_side_name, pair.folders):
        places: dict[str, set[str | None]] = defaultdict(set)
        for folder, split in zip(layout.folders, layout.splits, strict=True):
            for above in lineage(folder):
                if _side_name(above) == side:
                    places[above].add(split)
        sources = [
            source | {"uri": survey.at(place)} | ({"split": split} if split and not more else {})
            for place, (split, *more) in sorted(places.items())
        ]
        apart = len({own["split"] for own in sources if "split" in own}) == len(sources)
        if "masks" not in source and (apart or len(sources) == 1):
            reading.instead.append(sources)


def _side_name(folder: str) -> str:
    return re.sub(f"(?i){SPLIT_WORD}(?!(?-i:[a-z]))", "", basename(folder))


def _voc(survey: Survey, folder: Reading, pictures: pa.Array, layout: Layout) -> list[Reading]:
    segmented = any(basename(name) == "SegmentationClass" for name in survey.image_folders)
    if not (xml := survey.named(r"\.xml$")) and not segmented:
        return []
    images = voc_images(pictures).sort().to_pylist()
    places = dict(zip(xml, match_xml(xml, images), strict=True))
    matched = [key for key in xml if places[key] != NONE]
    texts = [ends(survey.tree.entry(key)) for key in (matched or xml)[:_PEEKS]]
    if xml and not any(re.search(rb"<annotation[\s>]", text) for text in texts):
        return []
    used = {key for key in xml if places[key] != AMBIGUOUS} | {*survey.named(f"{IMAGE_SET}|(^|/)ImageSets/")}
    source: Options = {"kind": "voc", "uri": survey.uri}
    if masks := folder.sources[0].get("masks"):
        used |= folder.used.intersection(survey.image_list)
        source |= {} if basename(masks).startswith("Segmentation") else {"masks": masks}
    reading = Reading([source], used, len(survey.images) + len(used))
    classes = set(filter(None, layout.labels))
    named = {
        name.decode(errors="replace") for text in texts for name in re.findall(rb"<name>\s*(.*?)\s*<", text)
    }
    if (
        xml
        and not matched
        and not any(stem_of(basename(key)).encode() in text for text in texts for key in images)
    ):
        reading.doubt, reading.instead = f"{some(xml, 3)} fit none of its images by name", [folder.sources]
    elif matched and layout.has_classes and classes.isdisjoint(named) and 2 * len(matched) < len(images):
        reading.doubt = f"its class folders and {some(matched, 3)} name different classes"
        reading.instead = [folder.sources]
    return [reading]


def _yolo(survey: Survey) -> list[Reading]:
    if not survey.named(r"\.txt$") or not (
        found := yolo_reading(survey.tree, survey.tree.keys.sort().to_pylist())
    ):
        return []
    return [Reading([_placed(survey, found[0])], set(found[1]), len(survey.images) + len(found[1]))]


def _with_tables(
    survey: Survey, folder: Reading, images: pa.Array, layout: Layout, tables: list[str]
) -> list[Reading]:
    """Tables may be the source, or say more about the images of a folder source."""
    readings = []
    paperwork = [
        key for key in survey.named(TABLE_SUFFIX) if is_paperwork(key) and "submission" in key.lower()
    ]
    joined = _joined(survey, folder, images, layout, tables)
    if found := table_reading(survey.tree, tables + paperwork, survey.image_list):
        sources, used, count = found
        if any("split" in source for source in sources):
            sources = [source | {"split": source.get("split", UNASSIGNED)} for source in sources]
        complete = count >= _LEAST_NAMED * len(survey.images)
        alone = complete and not (layout.has_classes or folder.used)
        score = len(survey.images) + count + len(used) if complete else 2 * count
        if any("masks" in source for source in sources):
            used, alone = [*used, *folder.used.intersection(survey.image_list)], complete
        if alone or not joined or not joined.used.issuperset(tables):
            readings.append(Reading([_placed(survey, source) for source in sources], set(used), score))
        elif joined.doubt:
            joined.instead.append([_placed(survey, source) for source in sources])
    return readings + ([joined] if joined else [])


def _joined(
    survey: Survey, folder: Reading, images: pa.Array, layout: Layout, tables: list[str]
) -> Reading | None:
    usable, disputed = [], []
    by_folder = layout.of_images(layout.labels)
    for key in tables:
        with suppress(InputError):
            more = read_metadata(
                [survey.tree.entry(key)],
                images,
                survey.tree.source,
                labels=by_folder if layout.has_classes else None,
            ).samples
            names = {name.lower().removeprefix("user.") for name in more.column_names}
            if names & _GEOMETRY or all(column.null_count == len(more) for column in more.columns):
                continue
            if holds_shapes(more.filter(_is_described(more))):
                continue
            usable.append(key)
            if "label" in more.column_names:
                same = pc.equal(more["label"], by_folder)
                disputed += [key] * bool(pc.any(same).as_py() and not pc.all(same).as_py())
    if not usable:
        return None
    named = [survey.at(key) for key in usable if key not in survey.named(METADATA)]
    source = folder.sources[0] | ({"metadata": named} if named else {})
    reading = replace(
        folder, sources=[source], used=folder.used | set(usable), score=folder.score + len(usable)
    )
    if disputed:
        reading.doubt = f"{some(disputed)} and the class folders give some images different labels"
        reading.instead = [folder.sources] if named else []
    return reading


def _is_described(more: pa.Table) -> pa.ChunkedArray:
    return reduce(pc.or_, (column.is_valid() for column in more.columns))


def _placed(survey: Survey, source: Options) -> Options:
    return source | {option: survey.at(source[option]) for option in source.keys() & {"uri", "root"}}
