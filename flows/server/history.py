"""Keeps what shardmill's own runs leave in the embedded server's database small, and bounded."""

import asyncio
import logging
from collections import deque

import sqlalchemy as sa
from prefect.server.database import provide_database_interface
from prefect.server.events.schemas.events import ReceivedEvent
from prefect.server.events.services import event_persister
from prefect.server.events.storage.database import write_events
from prefect.server.models.artifacts import delete_artifact
from prefect.server.schemas.states import TERMINAL_STATES
from sqlalchemy.ext.asyncio import AsyncSession

from shardmill.flows.server.own_runs import LABEL

_OUR_FLOWS = ("shardmill", "shardmill-features", "shardmill-knn")
_ROUTINE = (
    *(f"prefect.task-run.{state}" for state in ("Pending", "Running", "Completed", "Cached")),
    *("prefect.artifact.", "prefect.artifact-collection."),
)
_REMEMBERED_RUNS = 100
_PRUNE_SECONDS = 3600


def skip_routine_events() -> None:
    """They repeat what the tables of tasks and artifacts hold, at several times the size.

    Automations and the recorder of tasks still get them: they don't read the stored ones.
    """
    # An artifact's events name its flow run, and only the run's own events name the flow.
    our_runs: deque[str] = deque(maxlen=_REMEMBERED_RUNS)

    def is_routine(event: ReceivedEvent) -> bool:
        related = {each.role: each for each in event.related}
        is_ours = "flow" in related and related["flow"].name in _OUR_FLOWS
        if is_ours and event.event == "prefect.flow-run.Running":
            our_runs.append(event.resource.id)
        is_ours |= "flow-run" in related and related["flow-run"].id in our_runs
        return is_ours and event.event.startswith(_ROUTINE)

    async def write(session: AsyncSession, events: list[ReceivedEvent]) -> None:
        await write_events(session, [event for event in events if not is_routine(event)])

    event_persister.write_events = write


async def keep_pruning(keep: int) -> None:
    while True:
        try:
            await prune(keep)
        except sa.exc.SQLAlchemyError:
            logging.getLogger(__name__).exception("Old runs were not deleted")
        await asyncio.sleep(_PRUNE_SECONDS)


async def prune(keep: int) -> None:
    """Delete all but the last `keep` labelled runs that have ended, of each deployment and of none."""
    db = provide_database_interface()
    run, child = db.FlowRun, sa.orm.aliased(db.FlowRun)
    place = sa.func.row_number().over(partition_by=run.deployment_id, order_by=run.state_timestamp.desc())
    ended = run.state_type.in_(TERMINAL_STATES)
    ours = sa.select(run.id, place.label("place")).where(
        ended, run.labels[LABEL].as_string() == sa.cast(run.id, sa.String)
    )
    ranked = ours.subquery()
    # A step may call a flow of the user's, which would lose its parent.
    parents = sa.select(db.TaskRun.flow_run_id).join(child, child.parent_task_run_id == db.TaskRun.id)
    old = sa.select(ranked.c.id).where(
        ranked.c.place > keep, ~parents.where(db.TaskRun.flow_run_id == ranked.c.id).exists()
    )
    async with db.session_context() as session:
        ids = (await session.scalars(old.order_by(ranked.c.place.desc()))).all()
    # One at a time, so that no request waits long, and a server that stops leaves no half of a run.
    for id in ids:
        async with db.session_context(begin_transaction=True) as session:
            # It may have been retried since.
            if await session.scalar(sa.delete(run).where(run.id == id, ended).returning(run.id)):
                await session.execute(sa.delete(db.Log).where(db.Log.flow_run_id == id))
                made = await session.scalars(sa.select(db.Artifact.id).where(db.Artifact.flow_run_id == id))
                for artifact in made.all():
                    await delete_artifact(session, artifact)  # type: ignore[attr-defined]
