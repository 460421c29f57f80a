"""The CSV file of a reviewer's decisions."""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from shardmill.errors import InputError
from shardmill.samples.delimiters import find_header, split_rows
from shardmill.store import files

_DECISIONS = ("keep", "drop", "relabel")
# The first of these that a line fills in names its sample.
_NAMING = ("id", "path", "source", "url", "file", "filename", "file_name")
# The apostrophe that stops a spreadsheet from running a cell as a formula, as the report writes it.
_GUARD = re.compile(r"^'(?='*(?:\s*[=+\-@]|[\t\r]))")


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


def read_decisions(uri: str) -> Decisions:
    """The lines that decide something, in the file's order."""
    name, lines = files.redact(uri), []
    for line, cells in _records(files.read_text(uri), name):
        if not (decision := cells.get("decision", "").lower()):
            continue
        if decision not in _DECISIONS:
            raise InputError(f"{name}, line {line}: the decision is '{decision}'; use keep, drop or relabel.")
        if not (sample := next(filter(None, map(cells.get, _NAMING)), None)):
            raise InputError(f"{name}, line {line}: the id is empty; give the sample's id or its path.")
        label, reason = (_GUARD.sub("", cells.get(column, "")) or None for column in ("label", "reason"))
        if decision == "relabel" and not label:
            raise InputError(f"{name}, line {line}: relabel needs the new class in the label column.")
        label = label if decision == "relabel" else None
        lines.append(Decision(line, _GUARD.sub("", sample), decision, label, reason))
    return Decisions(uri, lines)


def _records(text: str, name: str) -> Iterator[tuple[int, dict[str, str]]]:
    """The number and the cells of each line below the header."""
    lines = list(io.StringIO(text.replace("\0", ""), newline=None))
    found = find_header(lines, lambda header: _is_header(header.cells))
    if not found:
        raise InputError(f"{name} has no header; its first line should be: id,decision,label,reason")
    header, line = [cell.strip().lower() for cell in found.cells], lines.index(found.line) + 2
    last = max(place for place, column in enumerate(header) if column)
    for cells in split_rows(lines[line - 1 :], found.delimiter):
        record = dict(zip(header, map(str.strip, cells), strict=False))
        if header[last] == "reason":  # whoever types a reason does not quote its commas
            record["reason"] = f"{found.delimiter} ".join(filter(None, map(str.strip, cells[last:])))
        yield line, record
        line += 1 + sum(cell.count("\n") for cell in cells)


def _is_header(cells: list[str]) -> bool:
    names = {cell.strip().lower() for cell in cells}
    return "decision" in names and not names.isdisjoint(_NAMING)
