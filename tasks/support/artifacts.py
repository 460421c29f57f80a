"""What a run shows in Prefect's UI, and the event that announces a version."""

import base64
import re
from pathlib import Path

from prefect import get_client
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.events import Event, Resource
from prefect.events.clients import get_events_client
from prefect.events.related import related_resources_from_run_context
from prefect.utilities.asyncutils import run_coro_as_sync

from shardmill.samples.pixels import read_previews
from shardmill.store import files
from shardmill.store.history import History
from shardmill.store.report_links import report_link
from shardmill.store.versions import REPORT
from shardmill.tasks.support.state import RunState

PUBLISHED_EVENT = "shardmill.version.published"


def announce_version(history: History, version: str, counts: dict[str, int], notes: list[str]) -> None:
    """Send the event that is owed for this version, if one is, whichever run moved `latest` to it."""
    if (move := history.unannounced_move(version)) is None:
        return
    name, uri = history.name, history.store.uri(history.folder(version))
    resource = {
        "prefect.resource.id": f"shardmill.dataset.{name}",
        "prefect.resource.name": name,
        "shardmill.version": version,
        "shardmill.uri": uri,
    }
    payload = {"name": name, "version": version, "uri": uri, "counts": counts}
    # Prefect's automations ignore an id that they have just seen.
    event = Event(id=move, event=PUBLISHED_EVENT, resource=Resource(resource), payload=payload)
    try:
        run_coro_as_sync(_send(event))
    except Exception as error:  # Prefect's client raises plain ones too
        notes.append(
            files.redact(f"Prefect did not take {PUBLISHED_EVENT} ({error}); the next run sends it.")
        )
    else:
        history.mark_announced(version)


async def _send(event: Event) -> None:
    """Returns once the server has the event. `emit_event` only queues it, and hides a failure."""
    async with get_client() as client, get_events_client(checkpoint_every=1) as events:
        event.related = await related_resources_from_run_context(client)
        await events.emit(event)


def show_summary(name: str, uri: str | None, facts: list[tuple[str, str]], notes: list[str]) -> None:
    lines = [f"# {_as_text(name)}", "", "| | |", "| --- | --- |"]
    lines += [f"| {_as_text(title)} | {_as_text(value)} |" for title, value in facts]
    lines += ["", *(f"- {_as_text(note)}" for note in notes)]
    create_markdown_artifact("\n".join(lines), _key(name, "summary"), "Summary")
    if uri is None:
        return
    report = files.join(uri, REPORT)
    if link := report_link(uri):
        text = "Open the report"
    else:
        # A browser follows no file:// or s3:// link from the UI, so the text is there to be copied.
        link, text = Path(report).as_uri() if files.is_local(report) else report, _as_text(report)
    create_link_artifact(link, text, _key(name, "report"), "Report")


def show_pictures(state: RunState) -> None:
    from shardmill.report import class_chart, duplicates_sheet

    run = state.run
    table, name = state.table.load(), run.recipe.name
    if classes := state.listing.summary["classes"]:
        _show_picture(class_chart(table, classes), _key(name, "classes"), "Classes, listed and kept")
    if sheet := duplicates_sheet(table, lambda rows: read_previews(run.store, rows)):
        _show_picture(sheet, _key(name, "duplicates"), "Sample duplicates")


def _key(name: str, what: str) -> str:
    return f"{re.sub('[^a-z0-9]+', '-', name.lower())}-{what}"


def _show_picture(webp: bytes, key: str, title: str) -> None:
    """As Markdown, because the UI prints the whole URL under an image artifact."""
    create_markdown_artifact(
        f"![{title}](data:image/webp;base64,{base64.b64encode(webp).decode()})", key, title
    )


def _as_text(text: str) -> str:
    """Class and file names must not become Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>|&!#~\r\n]", lambda found: f"&#{ord(found[0])};", text)
