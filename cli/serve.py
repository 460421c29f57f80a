"""shardmill serve"""

import shlex
import signal
import sys
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from shardmill.cli.printing import print_facts, print_line
from shardmill.cli.run import Overrides
from shardmill.errors import InputError, ShardmillError

if TYPE_CHECKING:
    from shardmill.flows.server import Server


def serve(
    *recipes: str,
    store: str | None = None,
    overrides: Overrides = None,
    cron: str | None = None,
    timezone: str | None = None,
    port: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65535))] = None,
) -> None:
    """Run recipes on this machine, on a schedule and from Prefect's UI, until stopped.

    Without PREFECT_API_URL, it starts a Prefect server of its own on loopback, and says how to sign in.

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
        from shardmill.recipe.secrets import resolved

        schedule = cron_schedule(cron, timezone)
        loaded = load_recipes(recipes, overrides or (), store)
        for recipe in loaded:
            try:
                check_before_work(resolved(recipe))
            except ShardmillError as error:  # The images may arrive before the first run.
                print(f"shardmill: a run of {recipe.name} would fail now. {error}", file=sys.stderr)

        def announce(ui: str | None, embedded: "Server | None") -> None:
            when = f"{schedule.cron} ({schedule.timezone})" if schedule else "none"
            facts = [("Deployment", f"shardmill/{recipe.name}") for recipe in loaded]
            facts += [("Schedule", when), *([("UI", ui)] if ui else [])]
            print_facts([*facts, *(_how_to_sign_in(embedded) if embedded else [])])
            print_line("Waiting for runs. Ctrl-C stops.")
            sys.stdout.flush()

        serving.serve(loaded, schedule, port, announce)
    except KeyboardInterrupt:
        return


def _how_to_sign_in(server: "Server") -> list[tuple[str, str]]:
    """Never the password itself, since this may be written to a log that others read."""
    if server.password_file:
        show = f"cat {shlex.quote(str(server.password_file))}"
        where, value = f"the line that `{show}` prints", f"$({show})"
    else:
        where, value = "your PREFECT_SERVER_API_AUTH_STRING", "$PREFECT_SERVER_API_AUTH_STRING"
    return [
        ("Sign in", f"with {where}"),
        ("Other shells", f'export PREFECT_API_URL={server.api_url} PREFECT_API_AUTH_STRING="{value}"'),
    ]
