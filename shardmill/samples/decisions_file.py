"""The CSV file of a reviewer's decisions."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from shardmill.errors import InputError
from shardmill.samples.delimiters import DELIMITERS, find_header, split_rows
from shardmill.store import files

DECISIONS = ("keep", "drop", "relabel")
HEADER = "id,decision,label,reason"
# The first of these that a line fills in names its sample.
_NAMING = ("id", "path", "source", "url", "file", "filename", "file_name")
# An apostrophe stops a spreadsheet from running a cell as a formula. Those that are there already count
# too, so that a reader can always take exactly one away.
_FORMULA = r"'*(?:\s*[=+\-@]|[\t\r])"
_GUARD = re.compile(f"^'(?={_FORMULA})")
_is_formula = re.compile(_FORMULA).match
# Any delimiter, since a spreadsheet splits by its own.
_needs_quotes = re.compile(f'["\r\n{DELIMITERS}]').search


class Decision(NamedTuple):
    """`sample` is an id, a path or a URL, as it was written."""

    line: int
    sample: str
    decision: str
    label: str | None
    reason: str | None


class Decisions(NamedTuple):
    uri: str
    lines: list[Decision]


class Record(NamedTuple):
    """A row below the header: the number of its first line, its text as it stands, and its cells."""

    line: int
    text: str
    cells: dict[str, str]

    @property
    def sample(self) -> str:
        return _GUARD.sub("", next(filter(None, map(self.cells.get, _NAMING)), ""))


@dataclass(frozen=True)
class Layout:
    """How one file spells its rows. `above` is the text before its `header` line."""

    above: str
    header: str
    delimiter: str
    newline: str

    @cached_property
    def columns(self) -> list[str]:
        return [title.strip().lower() for title in self._split(self.header)]

    @cached_property
    def naming(self) -> str:
        """The column for an id, which any of those that name a sample can hold."""
        return next(name for name in _NAMING if name in self.columns)

    @cached_property
    def _last(self) -> int:
        return max(place for place, column in enumerate(self.columns) if column)

    def by_column(self, cells: list[str]) -> dict[str, str]:
        found = dict(zip(self.columns, map(str.strip, cells), strict=False))
        if self.columns[self._last] == "reason":  # whoever types a reason does not quote its commas
            found["reason"] = f"{self.delimiter} ".join(filter(None, map(str.strip, cells[self._last :])))
        return found

    def row(self, id: str, decision: str, label: str | None, reason: str = "") -> str:
        cells = {self.naming: id, "decision": decision, "label": label or "", "reason": reason}
        return self._join([_inert(cells.get(column, "")) for column in self.columns])

    def undecided(self, text: str) -> str:
        """The row with its other cells, and no decision."""
        places = [place for place, column in enumerate(self.columns) if column == "decision"]
        return self._join(["" if place in places else cell for place, cell in enumerate(self._split(text))])

    def taken_over(self, text: str, old: "Layout") -> str:
        """A row that was written in another layout."""
        cells = old.by_column(old._split(text))
        return self._join([cells.get(column, "") for column in self.columns])

    def with_label(self) -> "Layout":
        """With a label column after the others. `widened` makes a row fit it."""
        titles = self._split(self.header)
        titles.insert(self._last + 1, "label")
        return replace(self, header=self._join(titles))

    def widened(self, text: str) -> str:
        cells, end = self._split(text), self._last + 1
        if len(cells) <= end:
            return text
        if self.columns[self._last] == "reason":
            return self._join([*cells[: self._last], self.by_column(cells)["reason"]])
        return self._join([*cells[:end], "", *cells[end:]])

    def _split(self, text: str) -> list[str]:
        return next(split_rows(io.StringIO(text, newline=None), self.delimiter), [])

    def _join(self, cells: list[str]) -> str:
        quoted = ('"' + cell.replace('"', '""') + '"' if _needs_quotes(cell) else cell for cell in cells)
        return self.delimiter.join(quoted) + self.newline


def read_decisions(uri: str) -> Decisions:
    """The lines that decide something, in the file's order."""
    name = files.redact(uri)
    try:
        text = files.read_text(uri)
    except InputError as error:
        # Were it taken for empty, a slip in the path would publish all that a reviewer dropped.
        if isinstance(error.__cause__, FileNotFoundError):
            raise InputError(
                f"{name} does not exist; check the path, or start the file with the line: {HEADER}"
            ) from error
        raise
    _, records = split_file(text, name)
    return Decisions(uri, [line for record in records if (line := decision_of(record, name))])


def decision_of(record: Record, name: str) -> Decision | None:
    line, _, cells = record
    if not (decision := cells.get("decision", "").lower()):
        return None
    if decision not in DECISIONS:
        raise InputError(f"{name}, line {line}: the decision is '{decision}'; use keep, drop or relabel.")
    if not (sample := record.sample):
        raise InputError(f"{name}, line {line}: the id is empty; give the sample's id or its path.")
    label, reason = (_GUARD.sub("", cells.get(column, "")) or None for column in ("label", "reason"))
    if decision == "relabel" and not label:
        raise InputError(f"{name}, line {line}: relabel needs the new class in the label column.")
    return Decision(line, sample, decision, label if decision == "relabel" else None, reason)


def split_file(text: str, name: str) -> tuple[Layout, Iterator[Record]]:
    """The layout's texts and the records' add up to the file, with an end to its last line."""
    written = list(io.StringIO(text.replace("\0", ""), newline=""))
    lines = [line.rstrip("\r\n") + "\n" for line in written]
    found = find_header(lines, lambda header: _is_header(header.cells))
    if not found:
        raise InputError(f"{name} has no header; its first line should be: {HEADER}")
    at = lines.index(found.line)
    newline = written[at][len(found.line) - 1 :] or "\n"
    if not written[-1].endswith(("\r", "\n")):
        written[-1] += newline
    layout = Layout("".join(written[:at]), written[at], found.delimiter, newline)

    def records(start: int) -> Iterator[Record]:
        for cells in split_rows(lines[start:], layout.delimiter):
            end = start + 1 + "".join(cells).count("\n")
            yield Record(start + 1, "".join(written[start:end]), layout.by_column(cells))
            start = end

    return layout, records(at + 1)


def _is_header(cells: list[str]) -> bool:
    names = {cell.strip().lower() for cell in cells}
    return "decision" in names and not names.isdisjoint(_NAMING)


def _inert(text: str) -> str:
    return f"'{text}" if _is_formula(text) else text
