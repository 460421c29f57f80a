"""Recording what came of each URL: its bytes and their measures, or why there are none."""

from collections.abc import Iterator
from typing import Literal

import pyarrow as pa

from shardmill.images import ImageError, probe, reencode
from shardmill.ingest import indexes
from shardmill.ingest.answers import Body
from shardmill.ingest.decoders import Outcome
from shardmill.ingest.failures import Failure
from shardmill.ingest.measuring import measure_all
from shardmill.ingest.reading import read_rows
from shardmill.ingest.recorder import Recorder, Row
from shardmill.recipe.stages import Download

_SHRUNK_QUALITY = 92
# A drawing or a screenshot stays lossless when it is shrunk.
_SHRUNK_FORMATS: dict[str, Literal["png", "webp"]] = {"png": "png", "gif": "png", "webp": "webp"}


class Receiver:
    """Records the outcomes of a part's URLs. Several threads call it at once."""

    def __init__(self, rows: pa.Table, download: Download, recorder: Recorder) -> None:
        self._rows = rows
        self._keys = rows["key"].to_pylist()
        self._download = download
        self._recorder = recorder
        # What came past a lifted check is fetched again when the check is back.
        self._terms = {
            "allow_private": True if download.allow_private else None,
            "obey_robots": None if download.obey_robots else False,
        }

    def __call__(self, outcomes: list[tuple[int, Outcome]]) -> None:
        for (row, body, fetched), measured in measure_all(self._bodies(outcomes)):
            if "reason" in measured:
                self._refuse(row, measured["reason"], again="again" in measured or body.may_be_cut)
                continue
            fetched |= {"key": self._keys[row], "sha256": measured["sha256"]} | self._terms
            self._recorder.add(fetched=fetched, measured={"key": measured["sha256"]} | measured)

    def _bodies(self, outcomes: list[tuple[int, Outcome]]) -> Iterator[tuple[tuple[int, Body, Row], bytes]]:
        for row, outcome in outcomes:
            if isinstance(outcome, Failure):
                self._fail(row, outcome)
                continue
            received = outcome.read()
            try:
                data = _shrunk(received, self._download.resize) if self._download.resize else received
            except ImageError as error:
                self._refuse(row, str(error), again=outcome.may_be_cut)
            else:
                yield (row, outcome, {"original": data, "received": len(received)}), data

    def _refuse(self, row: int, reason: str, *, again: bool) -> None:
        self._fail(row, Failure(reason, again=again), refused_by=indexes.VERSION)

    def _fail(self, row: int, failure: Failure, refused_by: int | None = None) -> None:
        one = self._rows.slice(row, 1)
        stored, settled = one["sha256"][0].as_py(), one["settled"][0].as_py()
        # A stored original outlives its URL. Only an opt-out or a newly strict option takes it out.
        forbidden = failure.option == "obey_robots" or (failure.option and not settled)
        if stored and not forbidden and not len(read_rows(one, self._recorder, lambda count: None)):
            return
        terms = {failure.option: getattr(self._download, failure.option)} if failure.option else {}
        outcome = {"reason": failure.reason, "again": failure.again, "refused_by": refused_by}
        self._recorder.add(fetched={"key": self._keys[row]} | outcome | terms)


def _shrunk(data: bytes, shorter_side: int) -> bytes:
    found = probe(data)
    scale = shorter_side / min(found.width, found.height)
    if scale >= 1:
        return data
    size = (round(found.width * scale), round(found.height * scale))
    return reencode(
        data, size=size, format=_SHRUNK_FORMATS.get(found.format, "jpeg"), quality=_SHRUNK_QUALITY
    )
