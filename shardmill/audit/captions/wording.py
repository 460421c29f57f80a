"""What is wrong with a caption whatever its picture shows. No model is needed."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.samples.codes import Column, combine

# On fewer pictures, one text is a product's or an event's.
_MANY_PICTURES = 10
_MANY_CLASSES = 3

# Arrow's \W would take in every letter that is not ASCII.
_EMPTY = r"^[\pP\pZ\pC\s=+~|<>^`]*((n/?a|nan|null|none|nil|undefined|object object)[\pP\pZ\pC\s=+~|<>^`]*)?$"
_SUFFIX = r"\.(jpe?g|jfif|png|gif|webp|bmp|tiff?|heic|heif|avif|svg)"
_FILE_NAME = (
    rf"^\s*(\S+|(file:)?([^\s,:]+ ){{1,4}}[^\s,:]+){_SUFFIX}\s*$|^\s*(https?://|www\.)\S+\s*$"
    r"|^\s*_?(img|dsc[fn]?|dcim|pxl|dji|gopr|mvimg|imgp|pict)[ _-]?\d{3}[\d _()-]*$"
    r"|^\s*(screen ?shot|whatsapp image|photo)[ _-]\d{4}[\d _.:-]*(at [\d .:]+([ap]m)?)?\s*$"
)
_PICTURE = (
    "image|img|photo|photograph|picture|pic|thumbnail|untitled|placeholder|caption|description|alt|enlarge"
)
_FILLER = (
    "an?|the|this|no|not|is|to|for|here|click|tap|view|see|full|size|larger|default|stock|product|featured"
    r"|related|text|available|unavailable|found|loading|coming|soon|missing|\d+"
)
_GAP = r"[\pP\pZ\s]"
_SAYS_NOTHING = rf"^{_GAP}*(({_FILLER}){_GAP}+)*({_PICTURE})\d*({_GAP}+({_FILLER}|{_PICTURE}))*{_GAP}*$"
_OF_A_WEB_PAGE = (
    r"©|https?://|www\.|\w\.(com|net|org)\b|\b(click (here|to|for|on)|copyright|rights reserved"
    r"|(buy|shop|order) now|add to (cart|basket)|free shipping|subscribe|(log|sign) in to|read more)\b"
)


def _matches(texts: Column, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, pattern, ignore_case=True))


def are_empty(texts: Column) -> np.ndarray:
    """Punctuation alone, or what a program writes for a missing value."""
    return _matches(texts, _EMPTY)


def are_file_names(texts: Column) -> np.ndarray:
    return _matches(texts, _FILE_NAME)


def say_nothing(texts: Column) -> np.ndarray:
    """Such as `Untitled`, `image 3` and `click to enlarge`."""
    return _matches(texts, _SAYS_NOTHING)


class Repeats(NamedTuple):
    """For each text: whether it is on `many` pictures, may be boilerplate, and surely is."""

    many: np.ndarray
    suspect: np.ndarray
    sure: np.ndarray


def find_repeats(texts: pa.Array, text: np.ndarray, image: np.ndarray, label: np.ndarray) -> Repeats:
    """Which texts stand under many pictures for no good reason.

    `text`, `image` and `label` have a number for each use of a text. A repeat is not suspect in itself where
    most captions repeat, as templates do, or where it goes with one class.
    """

    def distinct(values: np.ndarray) -> np.ndarray:
        firsts = np.unique(combine(text, values), return_index=True)[1]
        return np.bincount(text[firsts[values[firsts] >= 0]], minlength=len(texts))

    pictures, classes = distinct(image), distinct(label)
    many = pictures >= _MANY_PICTURES
    from_a_page = many.copy()
    from_a_page[many] = _matches(texts.filter(many), _OF_A_WEB_PAGE)
    templated = 2 * np.count_nonzero(pictures[text] > 1) > len(text)
    unusual = many & (classes != 1) & (not templated)
    return Repeats(many, unusual | from_a_page, from_a_page | (unusual & (classes >= _MANY_CLASSES)))
