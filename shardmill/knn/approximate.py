"""The near-linear search: each query probes its nearest cells, as many as the wanted recall takes.

The number of cells is tuned on one sample of the queries, and the recall is then measured on another. Both
are searched exactly. Where cells would save nothing, these functions say so, and the exact search is used.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardmill.knn import engine, renewal, workers
from shardmill.knn.arrays import spilling
from shardmill.knn.cells import CELL_ROWS, MEMORY_BYTES, CellCodes, Hardware, Router, by_home, k_means
from shardmill.knn.codes import WIDEST_INT8
from shardmill.knn.incremental import Earlier, matched, places_in
from shardmill.knn.job import RECALL_AT, Cells, Frame, Graph, Neighbors, Progress, SearchJob, no_neighbors
from shardmill.knn.multiply import best_instruction_set
from shardmill.knn.probing import CellSearch, Shortlist
from shardmill.knn.walking import Starts, Walker
from shardmill.samples.blocks import row_blocks, seeded_sample

SAMPLE_ROWS = 1000
# A near copy's cell is among the very first, however easy the other neighbours are to find.
FEWEST_PROBES = 16
# From so many probes on, it is quicker to make a sixth of them, and walk from there.
WALK_FROM_PROBES = 48
_PROBES_SAVED_BY_WALKING = 6
_NARROWEST_WALK = 8
# Scanning more of the base than this is no quicker than the exact search.
MOST_SCANNED = 0.35
# Tuning allows this share of the misses, so that the other sample rarely falls short by chance.
_TUNING_MISSES = 0.75
# Cells are made anew once this share of the rows has come or gone, in all or at once.
_MOST_CHANGED, _MOST_CHANGED_AT_ONCE = 0.5, 0.2
# Seen from a new row, the lists that want it lie in more cells than its own neighbours do.
_OFFER_PROBES = 2
_PAIRS_A_QUERY = 10_000
# The exact search holds its codes in memory, so it meets so much of the base at a time.
_TRUTH_VALUES = 1 << 29
Part = Mapping[str, np.ndarray]


class Approximation:
    """The search of one job for a `recall`. Its lists have `spare` places beyond k, for later updates."""

    cells: Cells

    def __init__(self, job: SearchJob, device: str, recall: float, spare: int = 0) -> None:
        self.k, self.device, self.recall = job.k, device, recall
        self.job = replace(job, found=no_neighbors(0, min(job.k + spare, len(job.base_rows) - job.skip_self)))
        work = len(job.slots) * _PAIRS_A_QUERY * job.base.width
        self.on = Hardware.choose(job.base.width, len(job.base_rows), engine.gpus_for(device, work))
        self._truths: dict[int, SearchJob] = {}

    def search(self, progress: Progress, earlier: Earlier | None = None) -> Graph | None:
        if earlier and (graph := self._update(earlier, progress)):
            return graph
        if not self.plan(lambda done: progress(0.2 * done)):
            return None
        if not self.cells.probes_before_walking:
            job = self._with_lists()
            self._probe(job, lambda done: progress(0.2 + 0.8 * done))
            return self._checked(job, progress)
        starts = self._search.starts(
            self.job, slice(None), self.cells.probes_before_walking, lambda done: progress(0.2 + 0.5 * done)
        )
        return self._walked(starts, lambda done: progress(0.7 + 0.3 * done))

    def plan(self, progress: Progress = lambda _: None) -> Cells | None:
        """Make the cells, and find how many of them a query must probe."""
        job = self.job
        if job.base.width > WIDEST_INT8:
            return None
        frame = Frame.around(job.base, job.base_rows)
        centres = k_means(job.base, job.base_rows, frame, CELL_ROWS, self.on)
        progress(0.3)
        router = Router(centres, self.on)
        base_homes = router.homes(job.base, job.base_rows, frame)
        query_homes = base_homes if job.skip_self else router.homes(job.queries, job.query_rows, frame)
        self.adopt(Cells(centres, frame, base_homes, query_homes, 0, 0), router)
        progress(0.6)
        probes = self._tuned_probes()
        walks = job.skip_self and probes >= WALK_FROM_PROBES and best_instruction_set()
        before = max(FEWEST_PROBES, probes // _PROBES_SAVED_BY_WALKING) if walks else 0
        self.cells = replace(self.cells, probes=probes, probes_before_walking=before)
        return self.cells if probes else None

    def adopt(self, cells: Cells, router: Router | None = None) -> None:
        """Use cells that were planned before, on any machine."""
        self.cells = cells
        self._search = CellSearch(self.job, cells, router or Router(cells.centres, self.on), self.device)

    def search_part(self, start: int, stop: int) -> Part:
        """The probing for this span of the queries, taken cell by cell."""
        if probes := self.cells.probes_before_walking:
            return self._search.starts(self.job, slice(start, stop), probes, lambda _: None)._asdict()
        order = by_home(self.cells.query_homes)
        homes = self.cells.query_homes[order]
        # A cell's queries stay together, since its crowds are searched together.
        begins = np.searchsorted(homes, homes)
        own = (start <= begins) & (begins < stop)
        slots = order[own]
        job = replace(
            self.job.asking(slots), found=_empty_lists(len(slots), self.job.k), slots=np.arange(len(slots))
        )
        self._search.improve(job, homes[own], self.cells.probes, lambda _: None)
        return {"slots": slots, **job.found._asdict()}

    def assemble(self, parts: Sequence[Part], progress: Progress) -> Graph | None:
        """The graph from the parts of all the queries, in order."""
        if self.cells.probes_before_walking:
            starts = (_concatenated([part[name] for part in parts]) for name in Starts._fields)
            return self._walked(Starts(*starts), progress)
        job = self._with_lists()
        for part in parts:
            for name, values in job.found._asdict().items():
                values[part["slots"]] = part[name]
        return self._checked(job, progress)

    def _with_lists(self) -> SearchJob:
        return replace(self.job, found=_empty_lists(len(self.job.slots), self.job.k))

    def _probe(self, job: SearchJob, progress: Progress, walk: Shortlist | None = None) -> None:
        self._search.improve(job, self.cells.query_homes, self.cells.probes, progress, walk)

    def _walked(self, starts: Starts, progress: Progress) -> Graph | None:
        cpu = Hardware.choose(self.job.base.width, 0, [])
        walker = Walker(self.job.base, self._search.base, self.cells.frame, starts, cpu)

        def walk(breadth: int) -> Shortlist:
            return lambda part, length: walker.nearest(part.query_rows, length, breadth)

        # A step in breadth costs about what a probe does. The narrowest still fills the far end of a list.
        breadth = _least(
            max(_NARROWEST_WALK, self.k // 4),
            lambda breadth: breadth <= max(self.k, self.cells.probes),
            lambda breadth: self._is_enough(self.cells.probes, walk(breadth)),
        )
        job = self._with_lists()
        self._probe(job, progress, walk(breadth) if breadth else None)
        return self._checked(job, progress)

    def _tuned_probes(self) -> int:
        return _least(max(FEWEST_PROBES, 4 * self.job.k // CELL_ROWS), self._worthwhile, self._is_enough)

    def _is_enough(self, probes: int, walk: Shortlist | None = None) -> bool:
        if 0 not in self._truths:
            self._truths[0], self._truths[1] = self._find_truths(self._sample(0), self._sample(1))
        truth = self._truths[0]
        trial = replace(truth, found=no_neighbors(len(truth.slots), self.job.k if walk else truth.k))
        self._search.improve(trial, self.cells.query_homes[self._sample(0)], probes, lambda _: None, walk)
        return 1 - _recall(trial.found.distances, truth) <= _TUNING_MISSES * (1 - self.recall)

    def _worthwhile(self, probes: int) -> bool:
        few = self.job.asking(slice(0, None, len(self.job.slots) // 256 + 1))
        most = MOST_SCANNED * len(self.job.base_rows)
        return probes < len(self.cells.centres) and self._search.rows_scanned(few, probes) <= most

    def _checked(self, job: SearchJob, progress: Progress) -> Graph | None:
        """Probe more cells until the recall is reached. Each try is judged on a sample of its own."""
        seed = 1
        while (recall := self._measured(job, seed)) < self.recall:
            self.cells, seed = replace(self.cells, probes=2 * self.cells.probes), seed + 1
            if not self._worthwhile(self.cells.probes):
                return None
            self._probe(job, lambda _: progress(1))
        return self._graph(job, recall)

    def _graph(self, job: SearchJob, recall: float) -> Graph:
        found, spare = (Neighbors(*(a[:, part] for a in job.found)) for part in np.s_[: self.k, self.k :])
        return Graph(found, recall, self.cells, spare)

    def _measured(self, job: SearchJob, seed: int) -> float:
        if seed not in self._truths:
            (self._truths[seed],) = self._find_truths(self._sample(seed))
        return _recall(job.found.distances[self._sample(seed)], self._truths[seed])

    def _sample(self, seed: int) -> np.ndarray:
        count = len(self.job.slots)
        return np.random.default_rng([seed, 2]).choice(count, min(count, SAMPLE_ROWS), replace=False)

    def _find_truths(self, *samples: np.ndarray) -> list[SearchJob]:
        """Search the samples exactly, and together, since each search encodes the whole base."""
        job = self.job.asking(np.concatenate(samples))
        count = len(job.slots)
        job = replace(job, found=no_neighbors(count, min(self.k, RECALL_AT)), slots=np.arange(count))
        self._search_exactly(job)
        truths = []
        for own in np.split(job.slots, np.cumsum([len(sample) for sample in samples]))[:-1]:
            found = Neighbors(*(array[own] for array in job.found))
            truths.append(replace(job.asking(own), found=found, slots=np.arange(len(own))))
        return truths

    def _search_exactly(self, job: SearchJob) -> None:
        for segment in row_blocks(len(job.base_rows), job.base.width, _TRUTH_VALUES):
            engine.improve(job.among(segment), self.device)

    def _update(self, earlier: Earlier, progress: Progress) -> Graph | None:
        """The earlier graph for today's rows, unless much has changed or its recall has become too low."""
        job, old = self.job, earlier.cells
        if old is None or earlier.spare is None:
            return None
        answers, numbers = matched(earlier, job.query_rows, job.base_rows)
        arrived = numbers < 0
        come_or_gone = len(old.base_homes) - len(numbers) + 2 * int(arrived.sum())
        changed, at_once = old.changed + come_or_gone, max(come_or_gone / len(numbers), (answers < 0).mean())
        if changed > _MOST_CHANGED * len(numbers) or at_once > _MOST_CHANGED_AT_ONCE:
            return None

        router, frame = Router(old.centres, self.on), old.frame
        base_homes = old.base_homes[numbers if earlier.base is None else places_in(numbers, earlier.base)]
        base_homes[arrived] = router.homes(job.base, job.base_rows[arrived], frame)
        homes = base_homes
        if not job.skip_self:
            homes = old.query_homes[answers]
            homes[answers < 0] = router.homes(job.queries, job.query_rows[answers < 0], frame)
        self.adopt(replace(old, base_homes=base_homes, query_homes=homes, changed=changed), router)

        job = self._with_lists()
        rows_now = np.r_[job.base_rows, -1][places_in(np.arange(numbers.max() + 2), numbers)]
        renewal.carry_over(job, [earlier.found, earlier.spare], answers, rows_now)
        if arrived.any():
            askers = self._search.base
            if not job.skip_self:
                askers = CellCodes(job.queries, job.query_rows, homes, router.count, frame, self.on)
            renewal.offer(
                job.among(arrived), base_homes[arrived], askers, router, frame, _OFFER_PROBES * old.probes
            )
        short = job.found.indices[:, self.k - 1] < 0
        self._search.improve(job.asking(short), homes[short], old.probes, progress)
        seed, new = 1 + changed, np.flatnonzero(answers < 0)
        if len(new):
            sample = new[seeded_sample(len(new), SAMPLE_ROWS)]
            self._truths[seed], truth = self._find_truths(self._sample(seed), sample)
            self._probe_further(job.asking(new), lambda: _recall(job.found.distances[sample], truth))
        recall = self._measured(job, seed)
        return self._graph(job, recall) if recall >= self.recall else None

    def _probe_further(self, new: SearchJob, recall: Callable[[], float]) -> None:
        """New rows may be of a kind that the cells don't suit, which a sample of all rows would hide."""
        probes = self.cells.probes
        while recall() < self.recall:
            probes *= 2
            if not self._worthwhile(probes):
                self._search_exactly(new)
                return
            self._search.improve(new, self.cells.query_homes[new.slots], probes, lambda _: None)


def _least(start: int, allowed: Callable[[int], bool], enough: Callable[[int], bool]) -> int:
    """Nearly the least effort from `start` on that is enough, or 0 if that is not allowed."""
    low = high = start
    while allowed(high) and not enough(high):
        low, high = high, high + (high + 1) // 2
    if not allowed(high):
        return 0
    while high - low > max(1, high // 12):
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def _recall(distances: np.ndarray, truth: SearchJob) -> float:
    """A row that ties with a true neighbour is as good as it."""
    return float((distances[:, : truth.k] <= truth.found.distances[:, -1:]).mean())


def _empty_lists(count: int, k: int) -> Neighbors:
    found = Neighbors(*(spilling((count, k), dtype, MEMORY_BYTES) for dtype in (np.int64, np.float64)))

    def fill(block: slice) -> None:
        found.indices[block], found.distances[block] = -1, np.inf

    workers.run_all(fill, row_blocks(count, k))
    return found


def _concatenated(arrays: list[np.ndarray]) -> np.ndarray:
    shape = sum(map(len, arrays)), arrays[0].shape[1]
    return np.concatenate(arrays, out=spilling(shape, arrays[0].dtype, MEMORY_BYTES))
