"""How an embedded server knows the runs of shardmill's flows from all others, and how many it keeps."""

import os

from shardmill.errors import InputError

# A server sets this to its API's URL, for the runs that use it.
EMBEDDED_VARIABLE = "SHARDMILL_EMBEDDED_API"
KEEP_VARIABLE = "SHARDMILL_KEEP_RUNS"
# Its value is the run's own id, because a subflow of the user's inherits its parent's labels.
LABEL = "shardmill.embedded-run"
USUALLY_KEPT = 200


def label_this_run() -> None:
    from prefect.context import FlowRunContext

    context = FlowRunContext.get()
    if not (context and (run := context.flow_run)) or run.parent_task_run_id:
        return
    if str(context.client.api_url).rstrip("/") == os.environ.get(EMBEDDED_VARIABLE):
        context.client.update_flow_run_labels(run.id, {LABEL: str(run.id)})


def runs_to_keep(otherwise: int = 0) -> int:
    """Of each deployment, and of none. 0 stands for all."""
    text = os.environ.get(KEEP_VARIABLE, "").strip() or str(otherwise)
    if not text.isdecimal():
        raise InputError(f"{KEEP_VARIABLE} is {text!r}; set it to a number of runs, or to 0 to keep all.")
    return int(text)
