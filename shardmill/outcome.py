"""What a run did."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

# The stages after which a run can stop with nothing published.
Stop = Literal["list", "ingest", "embed", "neighbors", "audit", "steps", "select", "write"]
Stage = Literal[Stop, "publish"]
STAGES: tuple[str, ...] = get_args(Stage)
Tally = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class RunResult:
    """The fields of `shardmill run --json`. A dry run has a `version` and `uri` only if they are certain."""

    name: str
    version: str | None
    uri: str | None
    counts: dict[str, int]
    stages: Tally
    splits: dict[str, int] = field(default_factory=dict)
    label_agreement: float | None = None
    notes: list[str] = field(default_factory=list)
    published: bool = False
    bytes_to_write: int | None = None
    table: str | None = None
    # What the run added to the store, linked or copied from the last version, and freed of the cache.
    bytes_added: int | None = None
    bytes_shared: int = 0
    bytes_freed: int = 0


def _empty_tally() -> Tally:
    return {stage: {"computed": 0, "reused": 0, "seconds": 0.0} for stage in STAGES}


@dataclass
class Ledger:
    """The running account of a run: each stage's work, what gc must keep, and notes for the summary."""

    tally: Tally = field(default_factory=_empty_tally)
    uses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Work that was stored on the way, by an attempt that was given up or on another machine.
    earlier: Tally = field(default_factory=_empty_tally)

    def count(self, stage: str, computed: int = 0, reused: int = 0, seconds: float = 0.0) -> None:
        _add(self.tally[stage], computed=computed, reused=reused, seconds=seconds)

    def remember(self, uses: list[str], notes: list[str]) -> None:
        self.uses += uses
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def credit(self, earlier: Tally) -> None:
        for stage, entry in earlier.items():
            _add(self.earlier[stage], computed=entry["computed"], seconds=entry["seconds"])

    def totals(self) -> Tally:
        """What was computed earlier in this run, and then found in the store, counts as computed."""
        totals = {stage: dict(entry) for stage, entry in self.tally.items()}
        for stage, entry in self.earlier.items():
            moved = min(entry["computed"], totals[stage]["reused"])
            _add(totals[stage], computed=moved, reused=-moved, seconds=entry["seconds"])
        return totals


def _add(entry: dict[str, Any], **amounts: float) -> None:
    for name, amount in amounts.items():
        entry[name] = round(entry[name] + amount, 3)


def facts_of(result: RunResult) -> list[tuple[str, str]]:
    """The summary's lines, for the terminal and the UI."""
    splits = ", ".join(f"{count:,} {split}" for split, count in result.splits.items())
    dropped = ", ".join(f"{count:,} {status}" for status, count in result.counts.items() if status != "kept")
    stages = ", ".join(
        f"{stage} {entry['seconds']:.1f} s" if entry["computed"] else f"{stage} cached"
        for stage, entry in result.stages.items()
        if entry["computed"] or entry["reused"]
    )
    agreement, change = result.label_agreement, "published" if result.published else "unchanged"
    facts = [
        ("Version", f"{result.version} ({change})" if result.version else "none: nothing was published"),
        ("Kept", f"{result.counts.get('kept', 0):,} of {sum(result.counts.values()):,} ({splits})"),
        ("Left out", dropped),
        ("Neighbours", "" if agreement is None else f"{agreement:.0%} share their image's label"),
        ("Stages", stages),
        ("Store", _growth(result)),
        ("Dataset", result.uri) if result.uri else ("Table", str(result.table)),
    ]
    return [(title, value) for title, value in facts if value]


def _growth(result: RunResult) -> str:
    from rich.filesize import decimal

    if result.bytes_added is None:
        return ""
    parts = [f"{decimal(result.bytes_added) if result.bytes_added else 'nothing'} added"]
    if result.bytes_shared:
        parts.append(f"{decimal(result.bytes_shared)} linked or copied from the last version")
    if result.bytes_freed:
        parts.append(f"{decimal(result.bytes_freed)} of outdated cache freed")
    return ", ".join(parts)
