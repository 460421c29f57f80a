"""When a URL's stored outcome can be reused. Each function takes rows of the originals' index."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.ingest import indexes
from shardmill.ingest.failures import MAY_LIFT
from shardmill.ingest.indexes import TERMS, as_mask, rows_for, signatures
from shardmill.recipe.stages import Download
from shardmill.store.tombstones import FORGOTTEN

# An image that took the place of so many different ones is a host's "no longer available" picture.
_PLACEHOLDER_REPLACES = 3


def is_settled(fetched: pa.Table, download: Download) -> np.ndarray:
    """Which URLs have an outcome that these options would give too, and that is not worth another try."""
    final = as_mask(pc.invert(fetched["again"])) & ~as_mask(pc.less(fetched["refused_by"], indexes.VERSION))
    # The first release gave up on these at once.
    undated = pc.and_(
        fetched["failed_since"].is_null(), pc.match_substring_regex(fetched["reason"], MAY_LIFT)
    )
    return final & ~as_mask(undated) & meets_terms(fetched, download)


def is_refused(fetched: pa.Table) -> np.ndarray:
    """Which URLs an option or a takedown keeps out, whatever is stored of them."""
    by_option = np.any([as_mask(fetched[option].is_valid()) for option in TERMS.names], axis=0)
    return (by_option & as_mask(fetched["reason"].is_valid())) | as_mask(
        pc.equal(fetched["reason"], FORGOTTEN)
    )


def meets_terms(fetched: pa.Table, download: Download) -> np.ndarray:
    meets = ~as_mask(pc.greater(fetched["received"], download.max_bytes))
    for option in TERMS.names:
        meets &= ~as_mask(pc.not_equal(fetched[option], getattr(download, option)))
    return meets


def is_enough(stored: pa.Table, download: Download) -> np.ndarray:
    """Which originals have all the pixels that a download would keep."""
    if download.resize is None:
        return as_mask(stored["resize"].is_null())
    return ~as_mask(pc.less(stored["resize"], download.resize))


def is_placeholder(rows: pa.Table) -> np.ndarray:
    """Which rows, given newest first, put a placeholder in the place of their key's first image."""
    stored = rows.select(["key", "sha256"]).drop_null()
    before = rows_for(stored.take(np.arange(len(stored))[::-1]), "key", rows["key"])["sha256"]
    replaces = as_mask(pc.not_equal(rows["sha256"], before))
    changes = pa.table({"new": rows["sha256"], "old": before}).filter(replaces)
    counts = changes.group_by("new").aggregate([("old", "count_distinct")])
    placeholders = counts["new"].filter(pc.greater_equal(counts["old_count_distinct"], _PLACEHOLDER_REPLACES))
    return replaces & as_mask(pc.is_in(rows["sha256"], placeholders))


def is_resigned(fetched: pa.Table, urls: pa.ChunkedArray) -> np.ndarray:
    """Which URLs failed under another signature than they have now."""
    failed = np.array(as_mask(fetched["signature"].is_valid()))
    failed[failed] = as_mask(
        pc.not_equal(fetched["signature"].filter(failed), signatures(urls.filter(failed)))
    )
    return failed
