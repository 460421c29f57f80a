"""Which samples an address asks for, in which order, and how many each filter would give."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError
from shardmill.samples import where
from shardmill.samples.cells import holds_numbers, is_text, to_numbers
from shardmill.samples.codes import equals
from shardmill.samples.rows import list_items
from shardmill.view.facets import FACETS, Facet, decision_facet, facets_of
from shardmill.view.featuremap import Atlas
from shardmill.view.lazy import once
from shardmill.view.review import Review
from shardmill.view.search import Search

Query = Mapping[str, list[str]]
SHUFFLED = "(random)"
# Numbers that only point at something.
_NO_SCORES = ("image", "position", "black_level", "white_level")


def first(query: Query, name: str) -> str:
    return query[name][0] if query.get(name) else ""


def score_columns(samples: pa.Table) -> list[str]:
    """The columns to sort by."""
    columns = zip(samples.column_names, samples.columns, strict=True)
    return [name for name, column in columns if name not in _NO_SCORES and _holds_scores(column)]


class Queries:
    """Values of one filter are alternatives, and different filters must all hold."""

    def __init__(self, samples: pa.Table, review: Review, search: Search, atlas: Atlas) -> None:
        self._samples, self._review, self._search = samples, review, search
        self._facets = once(lambda: facets_of(samples))
        self._numbers = functools.lru_cache(4)(self._read_numbers)
        tests: dict[str, Callable[[str], np.ndarray]] = {
            "where": lambda text: where.matches(samples, text),
            "find": self._containing,
            "area": atlas.within,
        }
        self._test = functools.lru_cache(16)(lambda name, text: tests[name](text))
        self._tested = tuple(tests)

    def rows(self, query: Query) -> np.ndarray:
        rows = np.flatnonzero(self._all_of(self._masks(query)))
        if first(query, "sort") == SHUFFLED:
            return np.random.default_rng(0).permutation(rows)
        if (values := self.values(query)) is None:
            return rows
        highest_first = first(query, "sort") and first(query, "order") != "asc"
        # NaN, which stands for none, sorts last either way.
        return rows[np.argsort(-values[rows] if highest_first else values[rows], kind="stable")]

    def values(self, query: Query) -> np.ndarray | None:
        """What the samples are sorted by: a column, else their distances in a search."""
        name = first(query, "sort")
        return self._numbers(name) if name not in ("", SHUFFLED) else self._distances(query)

    def counts(self, query: Query) -> dict[str, list[tuple[str, int]]]:
        """For each value of each facet, the samples that have it and pass the other filters."""
        facets, masks = {name: self._facet(name) for name in FACETS}, self._masks(query)
        return {
            name: list(zip(facet.values, facet.counts(self._all_of(masks, but=name)), strict=True))
            for name, facet in facets.items()
        }

    def _facet(self, name: str) -> Facet:
        return decision_facet(self._review.codes()) if name == "decision" else self._facets()[name]

    def _masks(self, query: Query) -> dict[str, np.ndarray]:
        count = len(self._samples)
        masks = {name: self._facet(name).having(query[name], count) for name in FACETS if name in query}
        masks |= {
            name: self._test(name, text) for name in self._tested if (text := first(query, name).strip())
        }
        if (distances := self._distances(query)) is not None:
            masks["search"] = ~np.isnan(distances)
        return masks

    def _all_of(self, masks: dict[str, np.ndarray], but: str = "") -> np.ndarray:
        others = (mask for name, mask in masks.items() if name != but)
        return functools.reduce(np.logical_and, others, np.ones(len(self._samples), bool))

    def _distances(self, query: Query) -> np.ndarray | None:
        kind = next((kind for kind in Search.KINDS if first(query, kind)), None)
        return self._search.distances(kind, first(query, kind)) if kind else None

    def _containing(self, text: str) -> np.ndarray:
        """In an id, a path or a caption, whatever its case."""

        def holds(column: pa.ChunkedArray) -> np.ndarray:
            return np.asarray(pc.match_substring(column, text, ignore_case=True).fill_null(False))

        found = holds(self._samples["source"]) | equals(self._samples["id"], text)
        owners, captions = list_items(self._samples, "captions")
        found[owners[holds(captions)]] = True
        return found

    def _read_numbers(self, name: str) -> np.ndarray:
        if name not in (scores := score_columns(self._samples)):
            raise InputError(f"{name!r} is no column of numbers; sort by {', '.join(scores)}.")
        column = self._samples[name]
        column = to_numbers(column, name) if is_text(column.type) else column
        return np.asarray(column.cast(pa.float64(), safe=False).fill_null(np.nan))


def _holds_scores(column: pa.ChunkedArray) -> bool:
    if column.null_count == len(column):
        return False
    if is_text(column.type):
        head = column.slice(0, 1000)
        return holds_numbers(head) and bool(
            pc.any(pc.match_substring_regex(head.cast(pa.string()), r"\d")).as_py()
        )
    return any(kind(column.type) for kind in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal))
