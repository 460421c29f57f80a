"""What a user's own task does to the table. An edit is stored by id, so that a repair can apply it again."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import DamagedError, InputError, ShardmillError
from shardmill.samples.schema import AVOID, USER_PREFIX, user_columns, with_columns
from shardmill.steps.columns import own_column
from shardmill.store.keys import table_key
from shardmill.store.results import Result, save_result
from shardmill.tasks.support.caching import save_layer
from shardmill.tasks.support.state import RunState
from shardmill.tasks.support.table import COLUMNS, overrule

_MAKER = "samples.with_columns"
_UNSEEN = "Came or changed during the run, after your own task had looked. The next run takes it up."


def id_array(ids: Iterable[str] | pa.Array | pa.ChunkedArray) -> pa.Array:
    try:
        if isinstance(ids, pa.Array | pa.ChunkedArray):
            ids = ids.to_pylist()
        return pa.array([ids] if isinstance(ids, str) else list(ids), pa.string())
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f"Samples are named by the texts of the `id` column ({error}).") from None


def drop(state: RunState, ids: pa.Array, reason: str) -> RunState:
    if not (isinstance(reason, str) and reason.strip()):
        raise InputError("samples.drop needs a reason, which the table and the report show.")
    seen = _seen(state)
    _check_ids(ids, seen)
    reasons = pc.if_else(pc.is_in(seen["id"], ids), reason, None)
    return _edited(state, with_columns(seen, {"reason": reasons}))


def add_columns(state: RunState, columns: Mapping[str, Any]) -> RunState:
    seen = _seen(state)
    stored_names = {name: stored for stored, name in user_columns(state.table.so_far()).items()}
    if isinstance(columns, pa.Table):
        columns = dict(zip(columns.column_names, columns.columns, strict=True))
    if not hasattr(columns, "items"):
        raise InputError(f"{_MAKER} takes a dict of columns, not a {type(columns).__name__}.")
    for name, values in columns.items():
        if hasattr(values, "iloc") and values.index.inferred_type == "string":  # pandas, indexed by id
            values = dict(
                zip(values.index, own_column(_MAKER, name, values, len(values)).to_pylist(), strict=True)
            )
        if isinstance(values, Mapping):
            _check_ids(id_array(values), seen)
            values = [values.get(each) for each in seen["id"].to_pylist()]
        column = own_column(_MAKER, name, values, len(seen))
        seen = with_columns(seen, {stored_names.get(name, USER_PREFIX + name): column})
    return _edited(state, seen)


def _seen(state: RunState) -> pa.Table:
    return state.table.load("id", "sha256", "label", "split")


def _check_ids(ids: pa.Array, seen: pa.Table) -> None:
    if len(unknown := ids.filter(pc.invert(pc.is_in(ids, seen["id"].combine_chunks())))):
        raise InputError(f"No sample has the id {unknown[0].as_py()!r}; take ids from table()['id'].")


def _edited(state: RunState, edit: pa.Table) -> RunState:
    # Always written: only the user's task could make a corrupt one again.
    return apply_edit(state, save_result(state.run.store, f"cache/edits/{table_key(edit)}", {COLUMNS: edit}))


def _read(edit: Result) -> pa.Table:
    try:
        return edit.table(COLUMNS)
    except DamagedError as error:  # no repair can make it again
        raise ShardmillError(
            f"What your own task did to the table is lost ({error}); run the flow again."
        ) from None


def apply_edit(state: RunState, stored: Result) -> RunState:
    """A row that the user's task never saw is left out, since the task may have been a filter."""
    table, edit = state.table.load("id", "sha256", "label", "split", "status", "reason"), _read(stored)
    edit = edit.take(pc.index_in(table["id"], value_set=edit["id"]))
    is_avoided = pc.equal(table["split"], AVOID)  # never written, and a filter must not disarm them
    if "reason" in edit.column_names:
        table = overrule(table, pc.and_not(edit["reason"].is_valid(), is_avoided), "filtered", edit["reason"])
    unseen = edit["id"].is_null()
    for name in ("sha256", "label", "split"):
        unseen = pc.or_(unseen, pc.not_equal(table[name].fill_null(""), edit[name].fill_null("")))
    table = overrule(table, pc.and_not(unseen, is_avoided), "filtered", _UNSEEN)
    own = {name: edit[name] for name in edit.column_names if name.startswith(USER_PREFIX)}
    layer = save_layer(state.run, with_columns(table.select(["status", "reason"]), own)).value
    ledger = copy.deepcopy(state.ledger)
    ledger.remember([stored.folder, layer.folder], [])
    return replace(
        state, table=state.table.under(layer), ledger=ledger, trail=(*state.trail, stored), written=None
    )
