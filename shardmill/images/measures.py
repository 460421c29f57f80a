"""What ingest records of an image's bytes. Run as a program, it answers batches of them over its pipes."""

import contextlib
import hashlib
import os
import pickle
import signal
import sys
from typing import Any

from PIL import Image

from shardmill.images.decoder import decode_and_probe
from shardmill.images.limits import ImageError
from shardmill.images.thumbnails import DECODE_SIDE, thumbnails_of

_WAITING_PIXELS = 1 << 20


def measure(images: list[bytes]) -> list[dict[str, Any]]:
    """Each image's hash, facts and thumbnails, or only a `reason` if it does not decode."""
    rows: list[dict[str, Any]] = []
    # A run of decodes and then a run of thumbnails keep each one's code in the processor's cache.
    waiting: list[tuple[dict[str, Any], Image.Image]] = []
    pixels = 0
    for data in images:
        try:
            picture, found = decode_and_probe(data, longer_side=DECODE_SIDE)
        except ImageError as error:
            rows.append({"reason": str(error)})
            continue
        rows.append({"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)} | found._asdict())
        waiting.append((rows[-1], picture))
        pixels += picture.width * picture.height
        del picture  # It may be huge, and must be gone before the next is decoded.
        if pixels > _WAITING_PIXELS:
            _add_thumbnails(waiting)
            waiting, pixels = [], 0
    _add_thumbnails(waiting)
    return rows


def _add_thumbnails(waiting: list[tuple[dict[str, Any], Image.Image]]) -> None:
    for (row, _), thumbnails in zip(waiting, thumbnails_of([picture for _, picture in waiting]), strict=True):
        row.update(thumbnails._asdict())


def _serve() -> None:
    """Answer until the parent closes the pipe or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The answers get a descriptor of their own, where a codec's printing can't land.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    answer: list[dict[str, Any]] = []  # The first says that the imports worked.
    with contextlib.suppress(EOFError):
        while True:
            answers.write(pickle.dumps(answer))
            answers.flush()
            answer = measure(pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    _serve()
