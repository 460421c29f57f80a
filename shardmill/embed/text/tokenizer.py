"""From a text to the arrays that a text tower takes."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.embed.models.files import current_revision, other_file, read_json
from shardmill.embed.models.towers import token_count
from shardmill.embed.quiet import first_line, quiet
from shardmill.embed.text.references import REFERENCE_CAPTIONS
from shardmill.errors import InputError

_WHOLE, _SETTINGS = "tokenizer.json", ("tokenizer_config.json", "special_tokens_map.json")
_VOCABULARIES = ("spiece.model", "tokenizer.model", "vocab.json", "merges.txt")
# A language that a tokenizer never learnt falls into short pieces: this share of English's bytes a token.
_SHORTEST_PIECES = 0.5
_MOST_UNKNOWN = 0.1
# Words of one or two letters say nothing of a language.
_WORD = re.compile(r"[^\W\d_]{3,}|[^\W\x00-\x7f]+")


class Tokenizer:
    """`length` is the tower's, and `encode` gives a text's tokens with those that start and end it."""

    def __init__(
        self, encode: Callable[[str], list[int]], pad: int, unknown: int | None, length: int
    ) -> None:
        self._encode, self._pad, self._length = encode, pad, length
        marks, example = encode(""), encode("a")
        starts = int(bool(marks) and marks[0] == example[0])
        self._start, self._end = marks[:starts], marks[starts:]
        self._unknown = -1 if unknown is None or unknown in marks else unknown

    def encode(self, text: str) -> list[int]:
        """Without the marks. These models were all trained on lower case, which not every tokenizer makes."""
        tokens = self._encode(" ".join(text.encode(errors="replace").decode().lower().split()))
        # A text may spell out the end mark, and would be cut off there.
        return [token for token in tokens if token not in self._start and token not in self._end]

    def windows(self, tokens: list[int]) -> list[np.ndarray]:
        """As many full windows as cover the tokens. Each is uint8 (1, length, 3), like a row of pixels."""
        room = self._length - len(self._start) - len(self._end)
        starts = np.linspace(0, max(len(tokens) - room, 0), max(-(-len(tokens) // room), 1)).astype(int)
        rows = np.full((len(starts), self._length), self._pad, "<u4")
        for row, start in zip(rows, starts, strict=True):
            window = [*self._start, *tokens[start : start + room], *self._end]
            row[: len(window)] = window
        return list(np.ascontiguousarray(rows.view(np.uint8).reshape(len(rows), 1, -1, 4)[..., :3]))

    def knows_language(self, text: str) -> bool:
        """Whether the text's words are of a script and a language that the tokenizer was made for."""
        words = " ".join(_WORD.findall(text))
        tokens = self.encode(words)
        if not tokens or tokens.count(self._unknown) > _MOST_UNKNOWN * len(tokens):
            return False
        letters, size = len(words) + 1, len(words.encode()) + 1
        return len(tokens) <= letters and size / len(tokens) >= _SHORTEST_PIECES * self._english_piece

    def knows_script(self, text: str) -> bool:
        """False if every word is unknown, or falls into bytes. Rare names pass this, unlike the above."""
        words = _WORD.findall(text)
        return not words or any(
            self._unknown not in (tokens := self.encode(word)) and len(tokens) <= len(word) + 1
            for word in words
        )

    @functools.cached_property
    def _english_piece(self) -> float:
        text = " ".join(_WORD.findall(" ".join(REFERENCE_CAPTIONS)))
        return len(text) / max(len(self.encode(text)), 1)


def check_text_model(model: str) -> None:
    """Raise InputError unless the model has a text tower and a tokenizer's files. Downloads no weights."""
    token_count(model)
    _files(model, current_revision(model))


def tokenizer_identity(model: str, revision: str) -> str:
    """A local model's revision covers its weights, and not these files."""
    contents = (path.read_bytes() for path in _files(model, revision, needed=False).values())
    return hashlib.sha256(b"\0".join(contents)).hexdigest()


def load_tokenizer(model: str, revision: str) -> Tokenizer:
    return _load(model, revision, tokenizer_identity(model, revision))


@functools.lru_cache(4)
def _load(model: str, revision: str, identity: str) -> Tokenizer:
    files, length = _files(model, revision), token_count(model)
    try:
        if _WHOLE in files:
            return _from_whole_file(files, length)
        from transformers import AutoTokenizer

        with quiet("transformers"):
            folder = next(iter(files.values())).parent
            made: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        encode = functools.partial(made.encode, verbose=False)
        return Tokenizer(encode, made.pad_token_id or 0, made.unk_token_id, length)
    except Exception as error:  # the library raises a bare Exception for a damaged file
        raise InputError(
            f"The tokenizer of '{model}' can't be loaded ({first_line(error)}): save it there again."
        ) from error


def _from_whole_file(files: dict[str, Path], length: int) -> Tokenizer:
    """This spares a run the seconds that transformers and torch take to import."""
    import tokenizers

    made = tokenizers.Tokenizer.from_file(str(files[_WHOLE]))
    made.no_padding()
    made.no_truncation()
    settings = read_json(files.get(_SETTINGS[1])) | read_json(files.get(_SETTINGS[0]))

    def number(name: str) -> int | None:
        token = settings.get(name) or ""
        return made.token_to_id(token if isinstance(token, str) else token["content"])

    return Tokenizer(
        lambda text: made.encode(text).ids, number("pad_token") or 0, number("unk_token"), length
    )


def _files(model: str, revision: str, *, needed: bool = True) -> dict[str, Path]:
    def found(*names: str) -> dict[str, Path]:
        return {name: path for name in names if (path := other_file(model, revision, name))}

    if not (vocabulary := found(_WHOLE) or found(*_VOCABULARIES)) and needed:
        raise InputError(
            f"Model '{model}' has no {_WHOLE}: save its tokenizer or processor beside its weights."
        )
    return vocabulary | found(*_SETTINGS)
