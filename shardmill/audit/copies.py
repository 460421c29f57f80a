"""From matching images to rows: which copy stays, which leak, and which disagree about their labels."""

from dataclasses import dataclass

import numpy as np

from shardmill.audit.links import Links, Partners, best_of, partners
from shardmill.audit.matches import Matcher
from shardmill.audit.previews import Previews
from shardmill.audit.rows import Rows
from shardmill.recipe.audit import Audit
from shardmill.samples.codes import combine, leaders

# Two labels on one picture are a disagreement. From this many on, it shows none of them.
PLACEHOLDER_LABELS = 3
# The levels by which a channel's mean moves under more than compression.
_RECOLOURED = 4


@dataclass(frozen=True)
class Copies:
    """But for `family`, each array has an item for every row. Those that name a row hold −1 for none."""

    family: np.ndarray  # for each image, the lowest image that a chain of copies leads to
    score: np.ndarray
    duplicate_of: np.ndarray
    conflict_with: np.ndarray
    leak_with: np.ndarray
    placeholder: np.ndarray


def find_copies(rows: Rows, matcher: Matcher, options: Audit) -> Copies:
    families = matcher.families()
    family = families[rows.image]
    related = np.flatnonzero(rows.live)
    related = related[np.bincount(family[related])[family[related]] > 1]
    rank = _ranks(rows, matcher.previews, family, related)
    kind = _kinds(rows, family, rank, related)
    _compare_with_best(rows, matcher, family, kind, rank, related)
    links = matcher.links()
    anywhere = rows.image.astype(np.int64)
    in_split = rows.split.astype(np.int64) << 32 | anywhere
    duplicate_of, conflict_with, leak_with = np.full((3, len(rows)), -1)
    placeholder = np.zeros(len(rows), bool)

    if options.leaks != "ignore":
        leak_with[related] = _across_splits(rows, links, rank, related, related)
    if options.duplicates != "ignore":
        own = related[~rows.avoid[related]]
        placeholder[own] = _placeholders(rows, matcher.previews, _keepers(links, in_split, rank, own), own)
        own = own[~placeholder[own]]
        if options.leaks == "drop":
            own = own[~rows.train[own] | (leak_with[own] < 0)]
        keeper = _keepers(links, kind << 32 | anywhere, rank, own)
        duplicate_of[own] = np.where(keeper == own, -1, keeper)
        # Rows that stay and still match must differ in label or group.
        staying = own[keeper == own]
        conflict_with[staying] = _copy(partners(links, in_split, rank, staying, staying))
    if options.leaks != "ignore":
        staying = related[duplicate_of[related] < 0]
        better = _across_splits(rows, links, rank, related, staying)
        leak_with[related] = np.where(better >= 0, better, leak_with[related])
        # An evaluation row stays if a training row matches it, and not the copy that would stand in for it.
        duplicate_of[leak_with[rows.train & (leak_with >= 0)]] = -1
    return Copies(families, _scores(rows, links, rank), duplicate_of, conflict_with, leak_with, placeholder)


def _copy(found: Partners) -> np.ndarray:
    return np.where(found.sure, found.row, -1)


def _ranks(rows: Rows, previews: Previews, family: np.ndarray, related: np.ndarray) -> np.ndarray:
    """The best copy has the lowest rank: labelled, then most pixels, then least compressed, then first."""
    image, pixels = rows.image[related], rows.pixels[related]
    # Padding adds pixels and no picture, so it counts against a copy, where there is a choice of sizes.
    choice = np.isin(family[related], family[related][pixels != pixels[leaders(family[related], pixels)]])
    looked, which = np.unique(image[choice], return_inverse=True)
    pixels[choice] *= previews.content(looked)[which] ** 2
    # A small JPEG can outweigh the lossless file that it was made from.
    keys = (
        -rows.size[related],
        ~rows.lossless[related],
        -pixels,
        rows.group[related] < 0,
        rows.annotation[related] < 0,
    )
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


def _compare_with_best(
    rows: Rows, matcher: Matcher, family: np.ndarray, kind: np.ndarray, rank: np.ndarray, related: np.ndarray
) -> None:
    """A row goes only for a row that it matches directly, and in a large family few are neighbours."""
    own = family[related]
    train = rows.train[related]
    bests = [best_of(combine(own, codes[related]), rank, related) for codes in (kind, rows.split)]
    for side in (train, ~train):
        cost = np.zeros(len(rows), np.int64)
        cost[related] = rank[related] + len(rows) * side
        bests.append(best_of(own, cost, related))
    matcher.compare(np.tile(rows.image[related], len(bests)), rows.image[np.concatenate(bests)])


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


def _placeholders(rows: Rows, previews: Previews, keeper: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Which rows show a picture that has many labels in one split. Its files go from every split."""

    def many_labels(counted: np.ndarray) -> np.ndarray:
        counted = counted & (rows.annotation[own] >= 0)
        pairs = np.unique(keeper[counted] << 32 | rows.annotation[own[counted]])
        return np.bincount(pairs >> 32, minlength=len(rows))[keeper] >= PLACEHOLDER_LABELS

    # One product in several colours is not one picture.
    plain = many_labels(np.ones(len(own), bool))
    edited = plain & (rows.image[own] != rows.image[keeper])
    plain[edited] = previews.colour_change(rows.image[own[edited]], rows.image[keeper[edited]]) < _RECOLOURED
    return np.isin(rows.image[own], rows.image[own[plain & many_labels(plain)]])


def _across_splits(
    rows: Rows, links: Links, rank: np.ndarray, askers: np.ndarray, among: np.ndarray
) -> np.ndarray:
    """Each row's best copy in another split. An evaluation row names one in train if it has one."""
    place = rows.image.astype(np.int64)
    found = np.full(len(askers), -1)
    train = rows.train[askers]
    for asking, others in ((train, ~rows.train[among]), (~train, rows.train[among])):
        found[asking] = _copy(partners(links, place, rank, askers[asking], among[others]))
    held_out = among[~rows.train[among]]
    for split in np.unique(rows.split[held_out]):
        asking = (found < 0) & ~train & (rows.split[askers] == split)
        others = held_out[rows.split[held_out] != split]
        found[asking] = _copy(partners(links, place, rank, askers[asking], others))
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
