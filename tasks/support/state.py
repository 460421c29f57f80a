"""What a run carries from one stage to the next. All of it points into the store."""

from dataclasses import dataclass, field

from shardmill.errors import InputError
from shardmill.outcome import Ledger
from shardmill.recipe import Recipe
from shardmill.samples.features import FeatureSpec
from shardmill.store.objects import Store
from shardmill.store.publishing import Target
from shardmill.store.results import Result
from shardmill.tasks.support.table import StoredTable


@dataclass(frozen=True)
class Run:
    """What was asked for. A `dry` run stops at the first costly work."""

    recipe: Recipe
    store: Store
    refresh: tuple[str, ...] = ()
    accept_loss: bool = False
    dry: bool = False


@dataclass(frozen=True)
class Graphs:
    """The features as one matrix, their graph, and the search of evaluation images in train."""

    matrix: Result
    graph: Result
    to_train: Result


@dataclass(frozen=True)
class Written:
    """A version whose outputs are in its folder. `carried` has the vectors that the outputs declared."""

    version: str
    target: Target
    kept: int
    carried: list[tuple[FeatureSpec, Result]]
    outputs: list[Result] = field(default_factory=list)


@dataclass(frozen=True)
class RunState:
    """`trail` has the stages so far by name, and a user's edits as their stored tables."""

    run: Run
    listing: Result
    listed_at: float
    table: StoredTable
    ledger: Ledger = field(default_factory=Ledger)
    trail: tuple[str | Result, ...] = ()
    vectors: Result | None = None
    graphs: Graphs | None = None
    # A GPU pool searches in the run in which it embeds. The neighbors stage takes the result from here.
    graphs_from_pool: Graphs | None = None
    # The pictures' vectors from the model that judged the captions.
    text_search: Result | None = None
    label_agreement: float | None = None
    written: Written | None = None
    moved_latest: bool = False
    # In a dry run: the images that would be read, and whether a stage had to estimate its work.
    unread: int = 0
    estimated: bool = False

    @classmethod
    def before_listing(cls, run: Run) -> "RunState":
        nothing = Result(run.store, "", {}, {})
        return cls(run, nothing, 0, StoredTable(nothing))

    def require(self, earlier: str, asker: str) -> None:
        if earlier not in self.trail:
            raise InputError(f"{asker} needs the result of tasks.{earlier}; call that first in your flow.")
