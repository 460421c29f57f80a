"""What a run did."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

if TYPE_CHECKING:
    from shardmill.tasks.support.caching import Step

T = TypeVar("T")

Stage = Literal["list", "ingest", "embed", "neighbors", "audit", "select", "write", "publish"]
STAGES: tuple[str, ...] = get_args(Stage)


@dataclass(frozen=True)
class RunResult:
    """The fields of `shardmill run --json`. A dry run has a `version` and `uri` only if they are certain."""

    name: str
    version: str | None
    uri: str | None
    counts: dict[str, int]
    stages: dict[str, dict[str, Any]]
    splits: dict[str, int] = field(default_factory=dict)
    label_agreement: float | None = None
    notes: list[str] = field(default_factory=list)
    published: bool = False
    bytes_to_write: int | None = None


@dataclass
class Ledger:
    """The running account of a flow's tasks."""

    stages: dict[str, dict[str, Any]] = field(
        default_factory=lambda: {stage: {"computed": 0, "reused": 0, "seconds": 0.0} for stage in STAGES}
    )
    uses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def count(self, stage: str, computed: int = 0, reused: int = 0, seconds: float = 0.0) -> None:
        entry = self.stages[stage]
        entry["computed"] += computed
        entry["reused"] += reused
        entry["seconds"] = round(entry["seconds"] + seconds, 3)

    def take(self, stage: str, step: "Step[T]") -> T:
        self.count(stage, step.computed, step.reused)
        self._remember(step.uses, step.notes)
        return step.value

    def _remember(self, uses: list[str], notes: list[str]) -> None:
        self.uses += uses
        self.notes = list(dict.fromkeys([*self.notes, *notes]))

    def absorb(self, other: "Ledger") -> None:
        for stage, entry in other.stages.items():
            self.count(stage, **entry)
        self._remember(other.uses, other.notes)

    def after(self, abandoned: "Ledger") -> None:
        """Take in an earlier pass: what it computed, and this pass reused, was computed by this run."""
        for stage, entry in abandoned.stages.items():
            moved = min(entry["computed"], self.stages[stage]["reused"])
            self.count(stage, moved, -moved, entry["seconds"])


def facts_of(result: RunResult) -> list[tuple[str, str]]:
    """The summary's lines, for the terminal and the UI."""
    splits = ", ".join(f"{count:,} {split}" for split, count in result.splits.items())
    dropped = ", ".join(f"{count:,} {status}" for status, count in result.counts.items() if status != "kept")
    stages = ", ".join(
        f"{stage} {entry['seconds']:.1f} s" if entry["computed"] else f"{stage} cached"
        for stage, entry in result.stages.items()
        if entry["computed"] or entry["reused"]
    )
    agreement = result.label_agreement
    facts = [
        ("Version", f"{result.version} ({'published' if result.published else 'unchanged'})"),
        ("Kept", f"{result.counts.get('kept', 0):,} of {sum(result.counts.values()):,} ({splits})"),
        ("Left out", dropped),
        ("Neighbours", "" if agreement is None else f"{agreement:.0%} share their image's label"),
        ("Stages", stages),
        ("Dataset", str(result.uri)),
    ]
    return [(title, value) for title, value in facts if value]
