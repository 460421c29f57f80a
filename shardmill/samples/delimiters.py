"""Splitting the lines of a CSV as people save it, and finding its header and delimiter."""

import csv
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

DELIMITERS = ",\t;|"
HEAD_LINES = 100
# So that no file makes reading take time in the square of its size.
_MOST_QUOTED_LINES = 1000


class Header(NamedTuple):
    line: str
    delimiter: str
    cells: list[str]
    below: list[str]  # the cells of the next line


def find_header(lines: Iterable[str], score: Callable[[Header], Any]) -> Header | None:
    """The first of the best-scoring ways to split one of the first lines, unless all scores are false."""
    head = list(itertools.islice(filter(str.strip, lines), HEAD_LINES))
    cells = {mark: [next(split_rows([line], mark), []) for line in head] + [[]] for mark in DELIMITERS}
    candidates = (
        Header(line, mark, *cells[mark][at : at + 2]) for at, line in enumerate(head) for mark in DELIMITERS
    )
    return max(filter(score, candidates), key=score, default=None)


def split_rows(
    lines: Iterable[str], delimiter: str, are_rows: Callable[[list[list[str]]], bool] = lambda _: False
) -> Iterator[list[str]]:
    """A line whose quotes don't pair up is split as it stands, so that it can't swallow the next ones.

    So is the first of several lines that quotes join, if `are_rows` takes them for rows of their own.
    """
    lines = iter(lines)
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            if len(taken) > _MOST_QUOTED_LINES:
                raise csv.Error
            yield line

    while True:
        try:
            for row in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                if len(taken) > 1 and are_rows([line.rstrip("\n").split(delimiter) for line in taken]):
                    raise csv.Error
                taken.clear()
                yield row
            return
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            cells = taken[0].rstrip("\n").split(delimiter)
            taken.clear()
            yield list(map(unquoted, cells))


def unquoted(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell
