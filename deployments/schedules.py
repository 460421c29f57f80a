"""The schedule that --cron names. It has a slug, so schedules added in the UI are left alone."""

from uuid import UUID

from croniter import CroniterBadDateError, croniter
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule
from pydantic import ValidationError

from shardmill.errors import InputError
from shardmill.flows.states import due_runs, skip

_SLUG = "shardmill"


def cron_schedule(cron: str | None, timezone: str | None) -> CronSchedule | None:
    if cron is None:
        if timezone:
            raise InputError("--timezone is the time zone of --cron; give both.")
        return None
    try:
        schedule = CronSchedule(cron=cron, timezone="UTC" if timezone is None else timezone)
        croniter(cron).get_next()  # The server takes the 30th of February, and then fails to schedule it.
    except CroniterBadDateError:
        raise InputError(f"--cron {cron!r} names a day that never comes; check its day and month.") from None
    except ValidationError as error:
        if error.errors()[0]["loc"] == ("timezone",):
            raise InputError(f"--timezone {timezone!r} is not a time zone, such as Europe/Paris.") from None
        raise InputError(
            f"--cron {cron!r} is not a cron expression, such as '0 2 * * *' for 02:00 every day."
        ) from None
    return schedule


def set_schedule(client: SyncPrefectClient, deployment_id: UUID, schedule: CronSchedule | None) -> None:
    """One that was switched off in the UI stays off. Overdue runs of an earlier recipe are dropped."""
    parameters = client.read_deployment(deployment_id).parameters
    for run in due_runs(client, deployment_id):
        if run.parameters.get("recipe") != parameters["recipe"]:
            skip(client, run, "The recipe changed after this run was scheduled.")
    old = next((each for each in client.read_deployment_schedules(deployment_id) if each.slug == _SLUG), None)
    if old and schedule:
        if old.schedule != schedule:
            client.update_deployment_schedule(deployment_id, old.id, schedule=schedule)
    elif old:
        client.delete_deployment_schedule(deployment_id, old.id)
    elif schedule:
        client.create_deployment_schedules(
            deployment_id, [DeploymentScheduleCreate(schedule=schedule, slug=_SLUG)]
        )
