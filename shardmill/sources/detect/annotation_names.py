"""Which of the files beside images are annotations: those that share their stems, or name them."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from posixpath import basename, dirname, splitext

from shardmill.errors import InputError
from shardmill.recipe.sources import TableColumns
from shardmill.sources.detect.readings import Survey, ends
from shardmill.sources.files.entries import Entry
from shardmill.sources.names import stem_of
from shardmill.sources.sidecars import is_paperwork
from shardmill.sources.tables.columns import texts
from shardmill.sources.tables.parsing import read_table
from shardmill.store import files

_gives_credit = re.compile(
    r"(?i)\b(cc[ -]by|cc0|licen[cs]ed? ?(under|:)|(photo|taken) by|public domain)\b|©"
).search
_ANNOTATION_SUFFIX = (
    r"\.(txt|caption|cls|jsonl?|ndjson|geojson|xml|csv|tsv|parquet|ya?ml|mat|np[yz]|pts|pkl|h5|lst|list|odgt"
    r"|ann|gt|box|cat|labels?)$|(^|/)[^./]+$"
)
_is_binary = re.compile(r"(?i)\.(mat|np[yz]|pkl|h5)$").search
_ROLE = re.compile(r"(?i)^gt_|[_.-](gt|ann|annotations?|labels?|polygons|keypoints|boxes|captions?)$")
_WORDS = re.compile(r"[^\s\"',;|<>:=/\\\[\](){}#]+").findall
_CELLS = re.compile(r"[^\n\r\t\"',;|<>/\\]+").findall
_PEEKS_A_FOLDER = 24
_MOST_PEEKS = 500


def annotation_files(survey: Survey, used: set[str]) -> list[str]:
    """Those that are not in `used`."""
    keys = [key for key in survey.named(_ANNOTATION_SUFFIX) if key not in used and not is_paperwork(key)]
    arrays = [key for key in keys if key.endswith(".npz")]
    if arrays and b"latents" in ends(survey.tree.entry(arrays[0])):  # a diffusion trainer's cache
        keys = [key for key in keys if not key.endswith(".npz")]
    if not keys:
        return []
    names = set(map(basename, survey.image_list))
    stems = set(map(stem_of, names))
    bare: list[str] = []
    found, rest = [], defaultdict(list)
    for key in keys:
        stem = stem_of(splitext(basename(key))[0])
        if "." not in basename(key):
            bare += [key] * (stem in stems)
        elif stem in stems or _ROLE.sub("", stem) in stems:
            found.append(key)
        elif not _is_binary(key):
            rest[dirname(key), splitext(key)[1]].append(key)
    # A file without a suffix may be an image too.
    if bare and ends(survey.tree.entry(bare[0])).lstrip()[:1] in (b"<", b"{"):
        found += bare
    peeked = [key for group in rest.values() for key in group[:_PEEKS_A_FOLDER]]
    peeked = sorted(peeked, key=lambda key: key.count("/"))[:_MOST_PEEKS]
    counts = Counter(map(dirname, survey.image_list))
    for key in peeked:
        text = _text(survey.tree.entry(key))
        credits = key.lower().endswith(".txt") and _gives_credit(text)
        if not credits and _names_images(text, names, stems, min(2, len(stems), counts[dirname(key)] or 2)):
            found.append(key)
    return sorted(found)


def _text(entry: Entry) -> str:
    if not entry.key.lower().endswith(".parquet"):
        return files.to_text(ends(entry))
    with suppress(InputError):
        columns = read_table(entry, TableColumns()).slice(0, 1000).columns
        rows = zip(*(texts(column).fill_null("").to_pylist() for column in columns), strict=True)
        return "\n".join(map(",".join, rows))
    return ""


def _names_images(text: str, names: set[str], stems: set[str], enough: int) -> bool:
    """A small number may happen to be a stem, so those count only if they lead most lines."""
    words = {*_WORDS(text), *map(str.strip, _CELLS(text))}
    if len(words & names) >= enough or sum(_is_distinct(word) for word in words & stems) >= enough:
        return True
    firsts = [
        basename(re.split(r"[\s,;|]", line.strip())[0].strip('"'))
        for line in text.splitlines()
        if line.strip()
    ]
    hits = {first for first in firsts if first in stems}
    return len(hits) >= enough and 2 * len(hits) >= min(len(set(firsts)), len(stems))


def _is_distinct(stem: str) -> bool:
    return any(map(str.isdigit, stem)) and (len(stem) > 5 or not stem.replace(".", "").isdigit())
