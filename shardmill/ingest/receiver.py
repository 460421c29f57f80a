"""Recording what came of each URL: its bytes and their measures, a stored original, or why there is none."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Literal

import pyarrow as pa

from shardmill.images import ImageError, probe, reencode
from shardmill.images.decoder import decode_values
from shardmill.ingest import indexes
from shardmill.ingest.failures import Failure
from shardmill.ingest.measuring import measure_all
from shardmill.ingest.reading import read_originals
from shardmill.ingest.recorder import Recorder, Row
from shardmill.ingest.screening import is_forgotten
from shardmill.recipe.stages import Download
from shardmill.store.tombstones import FORGOTTEN, Tombstones
from shardmill.store.urls import url_keys

if TYPE_CHECKING:
    from shardmill.ingest.decoders import Outcome

_SHRUNK_QUALITY = 92
# A drawing or a screenshot stays lossless when it is shrunk.
_SHRUNK_FORMATS: dict[str, Literal["png", "webp"]] = {"png": "png", "gif": "png", "webp": "webp"}

# A row number, its image, and its row in `originals` so far.
_Image = tuple[int, bytes, Row]


class Receiver:
    """Records the outcomes of a part's URLs. Several threads call it at once."""

    def __init__(
        self, rows: pa.Table, download: Download, recorder: Recorder, tombstones: Tombstones
    ) -> None:
        self._rows = rows
        self._keys, self._url_keys, self._stored, self._addresses = (
            rows[name].to_pylist() for name in ("key", "url_key", "sha256", "address")
        )
        self._download = download
        self._recorder = recorder
        self._tombstones = tombstones
        # What came past a lifted check is fetched again when the check is back.
        self._terms = {
            "allow_private": True if download.allow_private else None,
            "obey_robots": None if download.obey_robots else False,
        }

    def __call__(self, outcomes: "list[tuple[int, Outcome]]") -> None:
        may_be_cut, pictures = set(), {}

        def bodies() -> Iterator[_Image]:
            for row, outcome in outcomes:
                if isinstance(outcome, Failure):
                    self._fail(row, outcome)
                    continue
                if outcome.may_be_cut:
                    may_be_cut.add(row)
                data = outcome.read()
                if self._addresses[row]:
                    pictures[row] = hashlib.sha256(data).hexdigest()
                yield row, data, {"received": len(data)} | self._terms

        for (row, data, fetched), measured in self._measure(bodies()):
            if "reason" in measured:
                failure = Failure(measured["reason"], again="again" in measured or row in may_be_cut)
                self._fail(row, failure, refused_by=indexes.VERSION)
                continue
            if row in pictures:
                self._keep_answer(row, data, fetched, measured, pictures[row])
            else:
                self._keep(row, data, fetched, measured)
            if self._stored[row] not in (None, measured["sha256"]):
                # It stays in use if the new image proves to be a placeholder.
                self._measure_stored([row])

    def use_stored(self, rows: list[int], progress: Callable[[int], None]) -> list[int]:
        """Take these rows from their stored originals. Returns those that need a download after all."""
        copy = self._rows["copy"].to_pylist()
        own, others = [row for row in rows if not copy[row]], [row for row in rows if copy[row]]
        return self._measure_stored(own, progress) + self._copy_stored(others, {}, progress)

    def _measure_stored(
        self, rows: list[int], progress: Callable[[int], None] = lambda count: None
    ) -> list[int]:
        """Returns the rows whose original is corrupt."""
        left = set(rows)
        originals = zip(rows, read_originals(self._take(rows)), strict=True)
        for (row, data), measured in measure_all(((row, data), data) for row, data in originals if data):
            gone = "reason" not in measured and is_forgotten(measured, data, self._tombstones)
            self._recorder.add(
                measured={"key": self._stored[row]} | ({"reason": FORGOTTEN} if gone else measured)
            )
            left.remove(row)
            progress(1)
        return sorted(left)

    def _copy_stored(
        self, rows: list[int], more: Row, progress: Callable[[int], None] = lambda count: None
    ) -> list[int]:
        """Store the rows' originals under their own keys. Returns the rows whose original gave no image."""
        left, table = set(rows), self._take(rows)
        facts = table.select(["received", "resize", *self._terms]).to_pylist()
        images = zip(rows, read_originals(table), facts, strict=True)
        for (row, data, fetched), measured in self._measure(
            (row, data, fetched) for row, data, fetched in images if data
        ):
            if "reason" not in measured:
                if measured["sha256"] != self._stored[row]:
                    fetched["resized_from"] = self._stored[row]
                    fetched["earlier_resize"] = self._rows["resize"][row].as_py()
                self._keep(row, data, fetched | more, measured)
                left.remove(row)
                progress(1)
        return sorted(left)

    def _take(self, rows: list[int]) -> pa.Table:
        return self._rows.take(pa.array(rows, pa.int64()))

    def _measure(self, images: Iterable[_Image]) -> Iterator[tuple[_Image, Row]]:
        """Each image with its `original` added, and the measures of that or a `reason`."""
        resize, refused = self._download.resize, []

        def shrunk() -> Iterator[tuple[_Image, bytes]]:
            for row, data, fetched in images:
                try:
                    original = _shrunk(data, resize) if resize else data
                except ImageError as error:
                    refused.append(((row, b"", fetched), {"reason": str(error)}))
                    continue
                fetched |= {"original": original} | ({} if original is data else {"resize": resize})
                # Only a tombstone needs the large image, and a batch of them is heavy.
                yield (row, data if self._tombstones else b"", fetched), original

        yield from measure_all(shrunk())
        yield from refused

    def _keep_answer(self, row: int, data: bytes, fetched: Row, measured: Row, picture: str) -> None:
        """What a URL with a token gave. A new token shares the original of the same picture, and no other."""
        (work,) = self._rows.slice(row, 1).to_pylist()
        is_same = not work["name"] and work["last_picture"] in (picture, None)
        answer = _answer(work, picture, work["name"] or work["last_name" if is_same else "token"])
        if is_same and measured["sha256"] == work["last_sha256"]:
            self._recorder.add(measured={"key": measured["sha256"]} | measured, answer=answer)
            return
        if is_same:
            fetched |= {"key": work["last_key"], "url": work["last_url"]}
        elif not work["name"]:
            for column, resize in (("key", self._download.resize), ("url", None)):
                fetched[column] = url_keys(pa.array([work["token"]]), resize)[0].as_py()
        self._keep(row, data, fetched, measured, answer)

    def _keep(self, row: int, data: bytes, fetched: Row, measured: Row, answer: Row | None = None) -> None:
        fetched = {"key": self._keys[row], "url": self._url_keys[row]} | fetched
        if data and (
            hashlib.sha256(data).hexdigest() in self._tombstones.sha256s
            or is_forgotten(measured, data, self._tombstones)
        ):
            refusal = {"key": fetched["key"], "url": fetched["url"], "reason": FORGOTTEN}
            self._recorder.add(fetched=refusal, answer=answer)
            return
        sha256 = measured["sha256"]
        self._recorder.add(
            fetched=fetched | {"sha256": sha256}, measured={"key": sha256} | measured, answer=answer
        )

    def _fail(self, row: int, failure: Failure, refused_by: int | None = None) -> None:
        one = self._rows.slice(row, 1)
        (work,) = one.to_pylist()
        since = work["failed_since"] or int(time.time())
        retry = {
            "again": failure.is_worth_retrying(since),
            "failed_since": since,
            "signature": None if failure.option else indexes.signatures(one["url"])[0].as_py(),
        }
        # A stored original outlives its URL. Only an opt-out or a newly strict option takes it out.
        forbidden = failure.option == "obey_robots" or (failure.option and not work["allowed"])
        if work["sha256"] and not forbidden:
            # One that is too small is recorded with the failure, so that a larger one is asked for again.
            if work["copy"] or (not work["enough"] and retry["again"] != work["again"]):
                corrupt = self._copy_stored([row], {} if work["enough"] else retry)
            else:
                corrupt = self._measure_stored([row])
            if not corrupt:
                if work["assumed"] and not (retry["again"] or failure.option):  # or each run would ask again
                    self._recorder.add(answer=_answer(work, work["last_picture"], work["last_name"]))
                return
        terms = {failure.option: getattr(self._download, failure.option)} if failure.option else {}
        outcome = {
            "key": work["key"],
            "url": work["url_key"],
            "reason": failure.reason,
            "refused_by": refused_by,
        }
        self._recorder.add(fetched=outcome | retry | terms)


def _answer(work: Row, picture: str | None, name: str) -> Row:
    return {"key": work["token"], "address": work["address"], "picture": picture, "name": name}


def _shrunk(data: bytes, shorter_side: int) -> bytes:
    found = probe(data)
    scale = shorter_side / min(found.width, found.height)
    if scale >= 1:
        return data
    size = (round(found.width * scale), round(found.height * scale))
    format: Literal["jpeg", "png", "webp"] = _SHRUNK_FORMATS.get(found.format, "jpeg")
    if format == "jpeg" and not found.plain and decode_values(data) is not None:
        format = "png"
    return reencode(data, size=size, format=format, quality=_SHRUNK_QUALITY)
