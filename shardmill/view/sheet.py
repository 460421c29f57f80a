"""A decisions file in memory, and edits that leave the rest of it as its owner wrote it."""

import codecs
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from shardmill.errors import InputError
from shardmill.samples.decisions_file import HEADER, Decision, Decisions, Layout, decision_of, split_file
from shardmill.store import files

# Each with the byte order mark that it starts with, if any.
_ENCODINGS = (
    *((b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (b"", "cp1252"), (b"", "utf-16-le")),
    *((codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")),
)
# Gives the rows of the samples that each line names.
Finder = Callable[[Decisions], dict[str, list[int]]]


class Mark(NamedTuple):
    decision: str
    label: str | None = None


class Line(NamedTuple):
    """`rows` are the samples that it decides on. A `bare` line holds nothing but an id and a mark."""

    text: str
    rows: tuple[int, ...] = ()
    mark: Mark | None = None
    bare: bool = False


class Change(NamedTuple):
    """What an edit did: the marks that it set, the lines that it took from their places, and its blanks."""

    marks: dict[int, Mark | None]
    taken: list[tuple[int, Line]]
    blanks: list[Line]
    layout: Layout


@dataclass(frozen=True)
class Sheet:
    layout: Layout
    lines: list[Line]
    encoding: tuple[bytes, str]

    @cached_property
    def marks(self) -> dict[int, Mark | None]:
        """By the sample's row. Its last line holds."""
        return {row: line.mark for line in self.lines for row in line.rows}

    def encoded(self) -> bytes:
        text = "".join([self.layout.above, self.layout.header, *(line.text for line in self.lines)])
        mark, encoding = self.encoding
        if text.isascii() or mark:
            return mark + text.encode(encoding)
        with suppress(UnicodeError):
            if files.to_text(data := text.encode(encoding)) == text:
                return data
        return text.encode("utf-8-sig")

    def with_marks(
        self, marks: dict[int, Mark | None], ids: Callable[[list[int]], list[str]]
    ) -> tuple["Sheet", Change]:
        """A mark becomes a last line, and only bare lines give way to it. None takes a decision back."""
        marks = {row: mark for row, mark in marks.items() if self.marks.get(row) != mark}
        layout, old = self.layout, self.lines
        if "label" not in layout.columns and any(mark and mark.label for mark in marks.values()):
            layout, old = layout.with_label(), [one._replace(text=layout.widened(one.text)) for one in old]
        lines, taken, blanks = [], [], []
        for place, line in enumerate(old):
            if marks.keys().isdisjoint(line.rows):
                lines.append(line)
            elif line.bare:
                taken.append((place, line))
            elif any(marks.get(row) for row in line.rows):
                lines.append(line)
            else:
                taken.append((place, line))
                blanks.append(line._replace(text=layout.undecided(line.text)))
                lines.append(Line(blanks[-1].text))
        rows = list(marks)
        for row, id, mark in zip(rows, ids(rows), marks.values(), strict=True):
            if mark:
                lines.append(Line(layout.row(id, *mark), (row,), mark, True))
        return replace(self, layout=layout, lines=lines), Change(marks, taken, blanks, layout)

    def without(self, change: Change) -> tuple["Sheet", list[int]]:
        """The change undone for these samples: those that nobody has decided on otherwise since."""
        rows = {row for row, mark in change.marks.items() if self.marks.get(row) == mark}

        def current(line: Line) -> Line:
            same = change.layout == self.layout
            return line if same else line._replace(text=self.layout.taken_over(line.text, change.layout))

        def spelt(line: Line) -> str:
            return self.layout.taken_over(line.text, self.layout)

        blanks = Counter(spelt(current(line)) for line in change.blanks if not rows.isdisjoint(line.rows))

        def stays(line: Line) -> bool:
            if blanks and not line.rows and blanks[spelt(line)]:
                blanks[spelt(line)] -= 1
                return False
            return not (line.bare and line.rows[0] in rows)

        others, lines = filter(stays, self.lines), list[Line]()
        for place, line in change.taken:
            if not rows.isdisjoint(line.rows):
                lines += islice(others, max(place - len(lines), 0))
                lines.append(current(line))
        undone = replace(self, lines=[*lines, *others])
        return undone, [row for row in rows if undone.marks.get(row) != change.marks[row]]


def new_file(lines: Iterable[tuple[str, str, str, str]]) -> bytes:
    layout = Layout("", f"{HEADER}\n", ",", "\n")
    # Without the byte order mark, Excel misreads UTF-8.
    return "".join([layout.header, *(layout.row(*line) for line in lines)]).encode("utf-8-sig")


def parse_sheet(data: bytes, uri: str, find: Finder) -> Sheet:
    name = files.redact(uri)
    text = files.to_text(data)
    layout, records = split_file(text, name)
    ours, texts, decided, bare = {layout.naming, "decision", "label"}, [], [], []
    for record in records:
        texts.append(record.text)
        decided.append(decision_of(record, name))
        bare.append(all(column in ours for column, cell in record.cells.items() if cell))
        # Cells beyond the header are the owner's too.
        bare[-1] &= record.text.count(layout.delimiter) < len(layout.columns) or '"' in record.text
    rows_of = find(Decisions(uri, list(filter(None, decided))))
    marks: dict[Mark, Mark] = {}

    def line(text: str, decision: Decision | None, is_bare: bool) -> Line:
        if decision is None or not (rows := rows_of[decision.sample]):
            return Line(text)
        mark = Mark(decision.decision, decision.label)
        by_id = len(rows) == 1 and decision.sample.isalnum()
        return Line(text, tuple(rows), marks.setdefault(mark, mark), is_bare and by_id)

    return Sheet(layout, list(map(line, texts, decided, bare)), _encoding(data, text, name))


def names_a_sample(data: bytes, uri: str, find: Finder) -> bool:
    """Whether a file with a decisions header has a row for one of these samples, or has no row yet."""
    _, records = split_file(files.to_text(data), files.redact(uri))
    lines = (Decision(one.line, one.sample, "", None, None) for one in records if any(one.cells.values()))

    def finds(some: Iterable[Decision]) -> bool:
        try:
            return any(find(Decisions(uri, [line for line in some if line.sample])).values())
        except InputError:  # a path fits several
            return True

    first = list(islice(lines, 100))
    return not first or finds(first) or finds(lines)


def _encoding(data: bytes, text: str, name: str) -> tuple[bytes, str]:
    for mark, encoding in _ENCODINGS if "\0" not in text else ():
        if mark + text.encode(encoding, errors="replace") == data:
            return mark, encoding
    raise InputError(f"{name} has bytes that are not text, and a change would lose them; save it as UTF-8.")
