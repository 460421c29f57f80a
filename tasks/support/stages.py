"""Running a stage: its lease, its account, and the repair of corrupt cache entries on its way."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from shardmill.errors import DamagedError, ShardmillError
from shardmill.outcome import Ledger
from shardmill.store.disk import explain_full_disk
from shardmill.store.results import Result
from shardmill.tasks.execution.executor import Executor
from shardmill.tasks.execution.progress import log
from shardmill.tasks.execution.session import session_for
from shardmill.tasks.support.caching import WouldComputeError
from shardmill.tasks.support.dry_runs import estimate
from shardmill.tasks.support.edits import apply_edit
from shardmill.tasks.support.recovery import discard_corrupt
from shardmill.tasks.support.state import RunState

T = TypeVar("T")
StageFunction = Callable[[RunState, Executor], RunState]

# Each retry repairs one stage's corrupt cache entries.
_RETRY_LIMIT = 12
_functions: dict[str, StageFunction] = {}


def stage(name: str) -> Callable[[StageFunction], StageFunction]:
    """Register a stage's function under the name that stands for it in a run's trail."""
    return lambda function: _functions.setdefault(name, function)


class StaleCacheError(ShardmillError):
    """Cache entries proved corrupt and were discarded. `ledger` has what was done until then."""

    def __init__(self, cause: ShardmillError, ledger: Ledger) -> None:
        super().__init__(str(cause))
        self.cause = cause
        self.ledger = ledger


def run_stage(name: str, state: RunState) -> tuple[RunState, bool]:
    """The state after a stage, and whether all of the stage's work was in the store."""
    if state.run.dry:
        return _dry_run(name, state), False
    return with_repair(state, lambda current: attempt_stage(name, current))


def with_repair(state: RunState, action: Callable[[RunState], T]) -> T:
    """After a corrupt entry or a changed image, go through the trail again, with all the rest reused."""
    abandoned = Ledger()
    for retry in range(_RETRY_LIMIT):
        try:
            with explain_full_disk(state.run.store.url):
                return _discarding(_replayed(state, abandoned) if retry else state, action)
        except StaleCacheError as error:
            log(f"Repairing the cache: {error}", logging.WARNING)
            abandoned, cause = _carried_over(error.ledger), error.cause
    raise cause


def attempt_stage(name: str, state: RunState) -> tuple[RunState, bool]:
    with session_for(state.run) as session:
        executor = Executor(state.run, name, copy.deepcopy(state.ledger), session.cluster)
        try:
            after = _functions[name](_before(name, state), executor)
        except ShardmillError as error:
            executor.book_time()
            if discard_corrupt(state.run.store, executor.errors or [error]):
                raise StaleCacheError(error, executor.ledger) from error
            raise
    executor.book_time()
    return replace(after, ledger=executor.ledger, trail=(*state.trail, name)), executor.cached


def _before(name: str, state: RunState) -> RunState:
    """What was written no longer holds once another stage has run."""
    return state if name == "publish" else replace(state, written=None)


def _discarding(state: RunState, action: Callable[[RunState], T]) -> T:
    try:
        return action(state)
    except DamagedError as error:
        if discard_corrupt(state.run.store, [error]):
            raise StaleCacheError(error, state.ledger) from error
        raise


def _carried_over(abandoned: Ledger) -> Ledger:
    ledger = Ledger()
    ledger.credit(abandoned.earlier)
    ledger.credit(abandoned.tally)
    return ledger


def _replayed(state: RunState, ledger: Ledger) -> RunState:
    current = replace(RunState.before_listing(state.run), ledger=ledger)
    for entry in state.trail:
        current = _replay(entry, current)
    return current


def _replay(entry: str | Result, state: RunState) -> RunState:
    if isinstance(entry, str):
        return attempt_stage(entry, state)[0]
    return _discarding(state, lambda current: apply_edit(current, entry))


def _dry_run(name: str, state: RunState) -> RunState:
    executor = Executor(state.run, name, copy.deepcopy(state.ledger))
    try:
        # Embed can tell what it has of the images that were read. Later stages depend on all of them.
        if state.estimated or (state.unread and name != "embed"):
            raise WouldComputeError
        state = _functions[name](state, executor)
    except (WouldComputeError, DamagedError):
        estimate(name, state, executor.ledger)
        state = replace(state, estimated=True)
    return replace(state, ledger=executor.ledger, trail=(*state.trail, name))
