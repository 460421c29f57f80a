"""File names for text that users chose."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|%#\[\]{}]|^[. ]|[. ]$')
_WINDOWS_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\.|$)")
_LONGEST_BYTES = 120


def safe_names(names: Iterable[str], *, words_only: bool = False) -> dict[str, str]:
    """A file name for each name, distinct even on a disk that ignores case and Unicode form.

    A safe name stays as it is, and one that would meet another ends in a hash of itself.
    `words_only` admits only ASCII letters, digits and underscores.
    """
    chosen = {name: _safe(name, words_only) for name in names}
    taken = set()
    for name in sorted(chosen, key=lambda name: chosen[name] != name):
        while _folded(chosen[name]) in taken:
            chosen[name] += f"_{hashlib.sha256(name.encode()).hexdigest()[:6]}"
        taken.add(_folded(chosen[name]))
    return chosen


def _safe(name: str, words_only: bool) -> str:
    name = name.encode()[:_LONGEST_BYTES].decode(errors="ignore")
    name = re.sub(r"\W", "_", name, flags=re.ASCII) if words_only else _UNSAFE.sub("_", name)
    return f"_{name}" if not name or _WINDOWS_DEVICE.match(name) else name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()
