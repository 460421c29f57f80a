"""shardmill run"""

import dataclasses
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from shardmill.cli.printing import print_facts, print_json, print_line, size_text

if TYPE_CHECKING:
    from shardmill.flows import RunResult

Overrides = Annotated[list[str] | None, Parameter(name="--set", json_list=False)]


def run(
    recipe: str,
    /,
    *,
    store: str | None = None,
    overrides: Overrides = None,
    refresh: list[str] | None = None,
    dry_run: bool = False,
    until: str | None = None,
    accept_loss: bool = False,
    json: bool = False,
) -> None:
    """Build a dataset from a recipe, or from a folder of images.

    Parameters
    ----------
    recipe
        A recipe file, or a folder with one sub-folder a class.
    store
        Where results go. By default the recipe's store, else SHARDMILL_STORE, else ./shardmill-store.
    overrides
        Change one key of the recipe, such as select.per_class=100. Give it as often as you like.
    refresh
        Compute a stage again, whatever the cache holds.
    dry_run
        Only say what would be reused, computed and written.
    until
        Stop after this stage, publish nothing, and say where the table is.
    accept_loss
        Publish this once, although the sources lost much of the latest version.
    json
        Print the result as one JSON object.
    """
    from shardmill import flows

    # What a step or Ray prints would spoil the JSON.
    with redirect_stdout(sys.stderr if json else sys.stdout):
        result = flows.run(
            recipe,
            store=store,
            overrides=overrides or (),
            refresh=refresh or (),
            dry_run=dry_run,
            accept_loss=accept_loss,
            until=until,
        )
    if json:
        print_json(dataclasses.asdict(result))
    elif dry_run:
        _print_preview(result)
    else:
        print_summary(result)


def print_summary(result: "RunResult") -> None:
    from shardmill.outcome import facts_of

    report = [("Report", f"{result.uri}/report.html")] if result.uri else []
    print_facts([("Name", result.name), *facts_of(result), *report])
    _print_notes(result)


def _print_preview(result: "RunResult") -> None:
    print_line(
        f"A dry run of {result.name}. Counts after the first stage with work to do are upper estimates."
    )
    print_facts(
        (stage, f"would compute {entry['computed']:,}, reuse {entry['reused']:,}")
        for stage, entry in result.stages.items()
    )
    print_line(f"Would write about {size_text(result.bytes_to_write or 0)}.")
    _print_notes(result)


def _print_notes(result: "RunResult") -> None:
    for note in result.notes:
        print_line(f"- {note}")
