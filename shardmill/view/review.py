"""The decisions on a version: read from their file, and written straight to it."""

import hashlib
import random
import secrets
import threading
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import InputError, ShardmillError
from shardmill.report.earlier import applied_decisions
from shardmill.samples.codes import equals, places
from shardmill.samples.decisions_file import DECISIONS, Decision, Decisions
from shardmill.samples.decisions_names import class_names, find_samples
from shardmill.samples.rows import pick
from shardmill.samples.schema import AVOID
from shardmill.store import files
from shardmill.store.versions import Version
from shardmill.view.destination import Destination, choose_destination, recipe_option
from shardmill.view.lazy import once
from shardmill.view.sheet import Change, Mark, Sheet, names_a_sample, new_file, parse_sheet

T = TypeVar("T")
_TRIES = 40
# The oldest changes can no longer be undone once the later ones hold this many marks.
_UNDOABLE_MARKS = 1_000_000


class Review:
    def __init__(self, version: Version, samples: pa.Table, given: str | None = None) -> None:
        self._samples, self._classes = samples, version.classes
        self._keys = once(lambda: _keys(version, samples["source"]))
        self.destination = choose_destination(version, given, self._is_about_these)
        self._lock = threading.RLock()
        self._read: tuple[bytes, Sheet] | None = None
        self._summary: tuple[Sheet, np.ndarray, dict[str, Any]] | None = None
        self._changes: dict[str, Change] = {}

    def refresh(self) -> dict[str, Any]:
        """Read the file again, and sum it up. `revision` changes whenever the file has."""
        try:
            with self._lock:
                self._reread()
                return self._summed_up()[1]
        except (ShardmillError, OSError) as error:
            return {"problem": files.redact(str(error))}

    def marks(self) -> dict[int, Mark | None]:
        """By row, as they were last read or written."""
        return self._read[1].marks if self._read else {}

    def codes(self) -> np.ndarray:
        """Each sample's place in DECISIONS, or −1."""
        with self._lock:
            return self._summed_up()[0] if self._read else np.full(len(self._samples), -1, np.int8)

    def decide(self, rows: np.ndarray, decision: str, label: str | None = None) -> dict[str, Any]:
        """One of DECISIONS, `suggested` to relabel each as the audit suggests, or `clear`."""
        asked = len(rows)
        if decision != "clear":
            rows = rows[self.decidable[rows]]
        marks: dict[int, Mark | None]
        if decision == "suggested":
            own, other = pick(self._samples.select(["label", "suggested_label"]), rows).columns
            labels = pc.if_else(pc.equal(own, other).fill_null(False), None, other).to_pylist()
            new = {name: self._relabel(name) for name in set(labels) if name}
            marks = {row: new[name] for row, name in zip(rows.tolist(), labels, strict=True) if name}
        elif decision == "relabel":
            marks = dict.fromkeys(rows.tolist(), self._relabel(label or ""))
        elif decision in (*DECISIONS, "clear"):
            marks = dict.fromkeys(rows.tolist(), None if decision == "clear" else Mark(decision))
        else:
            raise InputError(f"The decision is {decision!r}; use keep, drop, relabel, suggested or clear.")
        with self._lock:
            change = self._edit(lambda sheet: sheet.with_marks(marks, self._ids))
            token = self._remember(change) if change.marks else None
        return {"change": token, "changed": len(change.marks), "skipped": asked - len(marks)}

    def undo(self, token: str) -> dict[str, Any]:
        with self._lock:
            if (change := self._changes.get(token)) is None:
                raise InputError("That change can no longer be undone; decide on its samples again.")
            rows = self._edit(lambda sheet: sheet.without(change))
            del self._changes[token]
        return {
            "changed": len(rows),
            "skipped": len(change.marks) - len(rows),
            "row": min(rows, default=None),
        }

    @cached_property
    def decidable(self) -> np.ndarray:
        """No decision acts on a sample that was never read, or is only compared against."""
        barred = equals(self._samples["status"], "failed") | equals(self._samples["split"], AVOID)
        return np.asarray(self._samples["sha256"].is_valid()) & ~barred

    def _find(self, decisions: Decisions) -> dict[str, list[int]]:
        by_id = all(line.sample.isalnum() for line in decisions.lines)
        named = self._samples.select(["id", "source", "split"])
        return find_samples(named.append_column("key", named["source"] if by_id else self._keys()), decisions)

    def _is_about_these(self, uri: str) -> bool:
        try:
            return names_a_sample(Destination(uri).read(), uri, self._find)
        except (ShardmillError, FileNotFoundError, PermissionError):
            return False

    def _reread(self) -> tuple[bytes, Sheet]:
        data = self.destination.read()
        if self._read is None or self._read[0] != data:
            # A new file takes the place of the recipe's, so the next run would undo what it lacked.
            content = data or new_file(applied_decisions(self._samples))
            self._read = data, parse_sheet(content, self.destination.uri, self._find)
        return self._read

    def _edit(self, edit: Callable[[Sheet], tuple[Sheet, T]]) -> T:
        """On the file as it is now, and again if another writer gets there first."""
        for attempt in range(_TRIES):
            data, sheet = self._reread()
            edited, outcome = edit(sheet)
            if edited.lines == sheet.lines:
                return outcome
            if self.destination.swap(data, content := edited.encoded()):
                self._read = content, edited
                return outcome
            time.sleep(random.uniform(0, 0.01 * attempt))
        raise ShardmillError(f"{files.redact(self.destination.uri)} keeps changing; decide again.")

    def _ids(self, rows: list[int]) -> list[str]:
        return list(pick(self._samples.select(["id"]), np.array(rows, np.int64))["id"].to_pylist())

    def _relabel(self, label: str) -> Mark:
        """With the class as the next run will read it, which must not stop at it."""
        if not label.strip():
            raise InputError("Relabel needs the new class; type its name.")
        label = label if label in self._classes else label.strip()
        try:
            label.encode()
            names = class_names([Decision(0, "", "relabel", label, None)], self._classes, "")
        except UnicodeError:
            raise InputError(f"The class {label!a} is not valid text; type it again.") from None
        except InputError as error:
            problem = str(error).partition(": ")[2]
            raise InputError(problem[0].upper() + problem[1:]) from None
        return Mark("relabel", names[label])

    def _remember(self, change: Change) -> str:
        self._changes[token := secrets.token_hex(8)] = change
        room = _UNDOABLE_MARKS
        for earlier in reversed(list(self._changes)):
            if room < 0:
                del self._changes[earlier]
            else:
                room -= len(self._changes[earlier].marks)
        return token

    def _summed_up(self) -> tuple[np.ndarray, dict[str, Any]]:
        assert self._read
        data, sheet = self._read
        if self._summary is None or self._summary[0] is not sheet:
            marks = {row: mark for row, mark in sheet.marks.items() if mark}
            codes = np.full(len(self._samples), -1, np.int8)
            codes[list(marks)] = [DECISIONS.index(mark.decision) for mark in marks.values()]
            pending = codes != places(self._samples["decision"], list(DECISIONS))
            relabelled = np.flatnonzero(~pending & (codes == DECISIONS.index("relabel")))
            labels = pick(self._samples.select(["label"]), relabelled)["label"].to_pylist()
            pending[relabelled] = [
                (marks[row].label or "").casefold() != (label or "").casefold()
                for row, label in zip(relabelled.tolist(), labels, strict=True)
            ]
            summary = {
                "revision": hashlib.sha256(data).hexdigest()[:16],
                "decided": len(marks),
                "pending": int((pending & self.decidable).sum()),
                "labels": sorted({mark.label for mark in set(marks.values()) if mark.label}),
            }
            self._summary = sheet, codes, summary
        return self._summary[1:]


def _keys(version: Version, sources: pa.ChunkedArray) -> pa.ChunkedArray:
    """Each path within its source, which a run prefers to any other that ends alike. It isn't published."""
    listed = recipe_option(version, "sources")
    roots = [one.get("uri") for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
    for root in sorted({root for root in roots if isinstance(root, str)}, key=len, reverse=True):
        inside = pc.starts_with(sources, f"{root}/")
        sources = pc.if_else(inside, pc.utf8_slice_codeunits(sources, len(root) + 1), sources)
    return sources
