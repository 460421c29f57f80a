"""shardmill serve"""

import signal
import sys
from typing import Annotated

from cyclopts import Parameter, validators

from shardmill.cli.printing import print_facts, print_line
from shardmill.cli.run import Overrides
from shardmill.errors import InputError, ShardmillError


def serve(
    *recipes: str,
    store: str | None = None,
    overrides: Overrides = None,
    cron: str | None = None,
    timezone: str | None = None,
    port: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65535))] = None,
) -> None:
    """Run recipes on this machine, on a schedule and from Prefect's UI, until stopped.

    Without PREFECT_API_URL, it starts a Prefect server of its own on loopback.

    Parameters
    ----------
    recipes
        Recipe files, or folders of images. Each becomes a deployment with the recipe's name.
    store
        Where results go. By default the recipe's store, else SHARDMILL_STORE, else ./shardmill-store.
    overrides
        Change one key of every recipe, such as select.per_class=100.
    cron
        When to run, such as '0 2 * * *'. Without it, runs start only when asked for.
    timezone
        The time zone of --cron, such as Europe/Paris. By default UTC.
    port
        The embedded server's port. By default 4200, or a free one if that is taken.
    """
    if not recipes:
        raise InputError("Name at least one recipe to serve.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from shardmill.deployments import serving
        from shardmill.deployments.recipes import load_recipes
        from shardmill.deployments.schedules import cron_schedule
        from shardmill.preflight.checks import check_before_work

        schedule = cron_schedule(cron, timezone)
        loaded = load_recipes(recipes, overrides or (), store)
        for recipe in loaded:
            try:
                check_before_work(recipe)
            except ShardmillError as error:  # The images may arrive before the first run.
                print(f"shardmill: a run of {recipe.name} would fail now. {error}", file=sys.stderr)

        def announce(ui: str | None) -> None:
            when = f"{schedule.cron} ({schedule.timezone})" if schedule else "none"
            facts = [("Deployment", f"shardmill/{recipe.name}") for recipe in loaded]
            print_facts([*facts, ("Schedule", when), *([("UI", ui)] if ui else [])])
            print_line("Waiting for runs. Ctrl-C stops.")
            sys.stdout.flush()

        serving.serve(loaded, schedule, port, announce)
    except KeyboardInterrupt:
        return
