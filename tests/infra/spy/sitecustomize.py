"""On the path of the tests' Ray nodes: notes the files that each task opens, and stops a task on request."""

import contextlib
import json
import os
import signal
import sys
import time

FOLDER = os.environ["SPY_FOLDER"]
_notes = os.open(f"{FOLDER}/notes.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def _note(**facts):
    facts |= {name: os.environ.get(name) for name in ("SPY_NODE", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
    os.write(_notes, json.dumps({"pid": os.getpid(), **facts}).encode() + b"\n")


def _ordered(action, task):
    """A test orders an action by making a file, and the first task to delete that file obeys."""
    stage = task.split(":")[0]
    for node in ("any", os.environ["SPY_NODE"]):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{FOLDER}/{action} {stage} on {node}")
            _note(task=task, action=action)
            return True
    return False


def _watch(event, arguments):
    if event != "open" or not (path := str(arguments[0])).endswith((".jpg", ".onnx", ".npy")):
        return
    contexts = getattr(sys.modules.get("prefect.context"), "TaskRunContext", None)
    if not (context := contexts and contexts.get()):
        return
    task = context.task_run.name
    _note(task=task, path=path)
    if _ordered("kill", task):
        os.kill(os.getpid(), signal.SIGKILL)
    if _ordered("hold", task):
        for _ in range(3000):
            time.sleep(0.1)


sys.addaudithook(_watch)
# Ray then starts as its minimal install does, without seconds of imports for a dashboard that is off.
sys.modules["ray.dashboard.optional_deps"] = None
