"""From matching images to rows: which copy stays, which leak, and which disagree about their labels."""

from dataclasses import dataclass

import numpy as np

from shardmill.audit.annotations import Objects
from shardmill.audit.links import Links, Partners, best_of, partners
from shardmill.audit.matches import Matcher
from shardmill.audit.rows import Rows, Tier
from shardmill.recipe.audit import Audit
from shardmill.samples.codes import combine, leaders

# Two labels on one picture are a disagreement. From this many on, it shows none of them.
PLACEHOLDER_LABELS = 3
_RANKING_ROUNDS = 3
# Copies with more different sets of objects than this all stay.
_OBJECT_SETS = 8


@dataclass(frozen=True)
class Copies:
    """Each array has an item for every row. Those that name a row hold −1 for none."""

    score: np.ndarray
    duplicate_of: np.ndarray
    conflict_with: np.ndarray
    leak_with: np.ndarray
    placeholder: np.ndarray


@dataclass(frozen=True)
class Lookalikes:
    match: np.ndarray  # for each row, or −1
    redundant: np.ndarray  # whether `drop` removes it


def find_copies(rows: Rows, matcher: Matcher, objects: Objects, options: Audit) -> Copies:
    family = matcher.copy_families()[rows.image]
    related = _related(family, np.flatnonzero(rows.live))
    # A comparison with the best copy may show that it is not the best.
    for _ in range(_RANKING_ROUNDS):
        rank = _ranks(rows, objects, matcher.worse(), related)
        kind = _kinds(rows, family, rank, related)
        matcher.compare(*_pairs_with_best(rows, family, kind, rank, related), prove=True)
        if np.array_equal(rank, _ranks(rows, objects, matcher.worse(), related)):
            break
    links = matcher.copies()
    anywhere = rows.image.astype(np.int64)
    in_split = rows.split.astype(np.int64) << 32 | anywhere
    duplicate_of, conflict_with, leak_with = np.full((3, len(rows)), -1)
    placeholder, leaving = np.zeros((2, len(rows)), bool)

    if options.leaks != "ignore":
        leak_with[related] = _across_splits(rows, links, rank, related, related)
        leaving = gives_way(rows, leak_with) & rows.droppable & (options.leaks == "drop")
    if options.duplicates != "ignore":
        own = related[~rows.avoid[related]]
        placeholder[own] = _placeholders(rows, _keepers(links, in_split, rank, own), own)
        own = own[~placeholder[own] & ~leaving[own]]
        keeper = _keepers_of_objects(links, kind << 32 | anywhere, rank, own, objects)
        duplicate_of[own] = np.where(keeper == own, -1, keeper)
        # Rows that stay and still match must differ in label, group or objects.
        staying = own[keeper == own]
        conflict_with[staying] = _sure(partners(links, in_split, rank, staying, staying))
    if options.leaks != "ignore":
        staying = related[(duplicate_of[related] < 0) & ~(leaving & ~rows.train)[related]]
        better = _across_splits(rows, links, rank, related, staying)
        as_high = (better >= 0) & (rows.tier[better] >= rows.tier[leak_with[related]])
        leak_with[related[as_high]] = better[as_high]
        # An evaluation row stays if a training row matches it, and not the copy that would stand in for it.
        duplicate_of[leak_with[gives_way(rows, leak_with)]] = -1
    return Copies(_scores(rows, links, rank), duplicate_of, conflict_with, leak_with, placeholder)


def find_lookalikes(rows: Rows, matcher: Matcher, objects: Objects, among: np.ndarray) -> Lookalikes:
    """Among these rows. Both of a pair name each other, and the one that `drop` would remove is marked."""
    family = matcher.lookalike_families()[rows.image]
    related = _related(family, among)
    # A look-alike's captions describe another picture, so they don't pass to the one that stays.
    rank = _ranks(rows, objects, matcher.worse(), related, first=rows.captioned)
    kind = _kinds(rows, family, rank, related)
    matcher.compare(*_pairs_with_best(rows, family, kind, rank, related), prove=False)
    links, anywhere = matcher.lookalikes(), rows.image.astype(np.int64)
    match = np.full(len(rows), -1)
    match[related] = _across_splits(rows, links, rank, related, related, identical=False)
    redundant = gives_way(rows, match)

    own = related[~rows.avoid[related] & ~(redundant & rows.droppable)[related]]
    keeper = _keepers(links, kind << 32 | anywhere, rank, own)
    thinned = rows.image[keeper] != rows.image[own]
    # What stays in an evaluation split names its match in train, if it has one.
    named = thinned & (rows.droppable[own] | (match[own] < 0))
    match[own[named]], redundant[own[thinned]] = keeper[named], True
    rest = own[match[own] < 0]
    in_split = rows.split.astype(np.int64) << 32 | anywhere
    match[rest] = _sure(partners(links, in_split, rank, rest, related, identical=False))
    return Lookalikes(match, redundant)


def gives_way(rows: Rows, match: np.ndarray) -> np.ndarray:
    """Whether each row has a match, and is the one of the two to go."""
    return (match >= 0) & (rows.tier < rows.tier[match])


def _related(family: np.ndarray, among: np.ndarray) -> np.ndarray:
    return among[np.bincount(family[among])[family[among]] > 1]


def _sure(found: Partners) -> np.ndarray:
    return np.where(found.sure, found.row, -1)


def _ranks(
    rows: Rows, objects: Objects, worse: np.ndarray, related: np.ndarray, first: np.ndarray | None = None
) -> np.ndarray:
    """The best copy has the lowest rank. The keys are in rising order of weight, and ties go to the first."""
    keys = [
        -rows.size[related],
        # A small JPEG can outweigh the lossless file that it was made from.
        ~rows.lossless[related],
        -rows.pixels[related],
        worse[rows.image[related]],
        *([] if first is None else [~first[related]]),
        -objects.amounts(related),
        rows.group[related] < 0,
        rows.annotation[related] < 0,
    ]
    rank = np.zeros(len(rows), np.int64)
    rank[related[np.lexsort(keys)]] = np.arange(len(related))
    return rank


def _kinds(rows: Rows, family: np.ndarray, rank: np.ndarray, related: np.ndarray) -> np.ndarray:
    """A number for each split, label and group: a copy can stand in only for one of its own kind."""
    place = combine(family[related], rows.split[related])

    def filled(codes: np.ndarray, peers: np.ndarray) -> np.ndarray:
        return np.where(codes < 0, codes[leaders(peers, rank[related] + len(rows) * (codes < 0))], codes)

    # A missing label or group disagrees with nothing, so it is that of the best copy which fits.
    annotation, group = rows.annotation[related], rows.group[related]
    annotation = filled(filled(annotation, combine(place, group)), place)
    kind = np.zeros(len(rows), np.int64)
    kind[related] = combine(rows.split[related], annotation, filled(group, combine(place, annotation)))
    return kind


def _pairs_with_best(
    rows: Rows, family: np.ndarray, kind: np.ndarray, rank: np.ndarray, related: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A row goes only for a row that it matches directly, and in a large family few are neighbours."""
    own = family[related]
    train = rows.train[related]
    bests = [best_of(combine(own, codes[related]), rank, related) for codes in (kind, rows.split)]
    for side in (train, ~train):
        cost = np.zeros(len(rows), np.int64)
        cost[related] = rank[related] + len(rows) * side
        bests.append(best_of(own, cost, related))
    return np.tile(rows.image[related], len(bests)), rows.image[np.concatenate(bests)]


def _keepers(links: Links, place: np.ndarray, rank: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The row that stays in place of each. Best first, a row that stays takes all of its free copies."""
    places, spot = np.unique(place[rows], return_inverse=True)
    best = np.empty(len(places), np.int64)
    best[spot] = best_of(spot, rank, rows)
    taker, taken, link = links.joined(places, places)
    downhill = links.sure[link] & (rank[best[taker]] < rank[best[taken]])
    taker, taken = taker[downhill], taken[downhill]
    order = np.argsort(rank[best[taker]], kind="stable")
    # Each step hangs on the ones before it. There is one for each pair of edited copies, not for each row.
    owner = list(range(len(places)))
    for better, worse in zip(taker[order].tolist(), taken[order].tolist(), strict=True):
        if owner[better] == better and owner[worse] == worse:
            owner[worse] = better
    return best[np.array(owner, np.int64)[spot]]


def _keepers_of_objects(
    links: Links, place: np.ndarray, rank: np.ndarray, rows: np.ndarray, objects: Objects
) -> np.ndarray:
    """As `_keepers`, but a row goes only for one that has all of its objects."""
    keeper, waiting = rows.copy(), np.arange(len(rows))
    for _ in range(_OBJECT_SETS):
        found = _keepers(links, place, rank, rows[waiting])
        covered = objects.covered(rows[waiting], found)
        keeper[waiting[covered]] = found[covered]
        waiting = waiting[~covered]
    return keeper


def _placeholders(rows: Rows, keeper: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Which rows show a picture that has many labels in one split. Its files count in every split."""
    labelled = rows.annotation[own] >= 0
    pairs = np.unique(keeper[labelled] << 32 | rows.annotation[own[labelled]])
    many = np.bincount(pairs >> 32, minlength=len(rows))[keeper] >= PLACEHOLDER_LABELS
    return np.isin(rows.image[own], rows.image[own[many]])


def _across_splits(
    rows: Rows,
    links: Links,
    rank: np.ndarray,
    askers: np.ndarray,
    among: np.ndarray,
    *,
    identical: bool = True,
) -> np.ndarray:
    """Each row's best match in another split: one that it must give way to, or else one in train, or any."""
    place, found = rows.image.astype(np.int64), np.full(len(askers), -1)
    among = among[rows.tier[among] != Tier.POOL]
    peers = combine(rows.split[askers], rows.tier[askers])
    for group, first in zip(*np.unique(peers, return_index=True), strict=True):
        row = askers[first]
        others = among[rows.split[among] != rows.split[row]]
        higher = (rows.tier[others] > rows.tier[row]) & rows.droppable[row]
        for choice in (higher, rows.train[others], ~rows.train[others]):
            asking = (peers == group) & (found < 0)
            found[asking] = _sure(
                partners(links, place, rank, askers[asking], others[choice], identical=identical)
            )
    return found


def _scores(rows: Rows, links: Links, rank: np.ndarray) -> np.ndarray:
    """A training row's score is for its best match anywhere, and any other's for its best match in train."""
    score = np.zeros(len(rows), np.float32)
    place = rows.image.astype(np.int64)
    live, train = np.flatnonzero(rows.live), np.flatnonzero(rows.train)
    held_out = np.flatnonzero(rows.live & ~rows.train)
    score[train] = partners(links, place, rank, train, live).score
    score[held_out] = partners(links, place, rank, held_out, train if len(train) else live).score
    return score
