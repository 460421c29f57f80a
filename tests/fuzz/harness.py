"""Runs one input at a time in a child process, under a cap on memory and time."""

import faulthandler
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from shardmill.errors import ShardmillError

WORKED, REFUSED = "worked", "refused"
MEMORY_BYTES = 768 << 20
# Processor time, so that a busy machine fails nothing. The clock only ends a wait that would never end.
CPU_SECONDS, CLOCK_SECONDS = 5, 120
_LONGEST_MESSAGE = 2000


class Sandbox:
    """`run` gives WORKED, REFUSED, or a text that describes the fault. A child that dies is replaced."""

    def __init__(self):
        self._child = None
        self._warm = set()

    def run(self, check, data, *, valid, cpu_seconds=CPU_SECONDS, clock_seconds=CLOCK_SECONDS):
        """`check(data, folder)` first gets the `valid` input without a cap, to import what it needs."""
        if (check, valid) not in self._warm:
            outcome = self._ask(check, valid, None)
            assert outcome == WORKED, f"the valid input fails: {outcome}"
            self._warm.add((check, valid))
        return self._ask(check, data, (cpu_seconds, clock_seconds))

    def close(self):
        if self._child:
            self._child.kill()
            self._child.join()
            self._pipe.close()
            self._folder.cleanup()
        self._child, self._warm = None, set()

    def _ask(self, *request):
        if not self._child:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._folder = tempfile.TemporaryDirectory(prefix="fuzz-")
            self._child = context.Process(target=_serve, args=(theirs, self._folder.name), daemon=True)
            self._child.start()
            theirs.close()
        self._pipe.send(request)
        try:
            return self._pipe.recv()
        except EOFError:
            self._child.join()
            status, stack = self._child.exitcode, Path(self._folder.name, "stack").read_text()
            self.close()
            kind = "hang" if -status in (signal.SIGPROF, signal.SIGALRM) else f"crash with status {status}"
            return f"{kind}\n{stack}"


def _serve(pipe, root):
    # Allocators and thread pools that reserve address space in advance would use up the cap.
    os.environ.update(ARROW_DEFAULT_MEMORY_POOL="system", OMP_NUM_THREADS="1", ARROW_IO_THREADS="1")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.addaudithook(_stay_offline)
    warnings.simplefilter("ignore")
    with Path(root, "stack").open("w") as stack:
        faulthandler.enable(stack)
        for timer in (signal.SIGPROF, signal.SIGALRM):
            # The default action then ends the process, even inside C code.
            faulthandler.register(timer, stack, chain=True)
        while True:
            check, data, seconds = pipe.recv()
            with tempfile.TemporaryDirectory(dir=root) as folder:
                pipe.send(_outcome(check, data, Path(folder), seconds))


def _stay_offline(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise AssertionError("an input led to the network")


def _outcome(check, data, folder, seconds):
    before = resource.getrlimit(resource.RLIMIT_AS)
    try:
        try:
            if seconds:
                used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY_BYTES, before[1]))
                _set_timers(*seconds)
            check(data, folder)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)
            _set_timers(0, 0)
    except Exception as error:
        return _judged(error)
    return WORKED


def _set_timers(cpu_seconds, clock_seconds):
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    signal.setitimer(signal.ITIMER_REAL, clock_seconds)


def _judged(error):
    # A parser that reports running out of memory as a bad file has still run out of it.
    cause = error
    while cause and not isinstance(cause, MemoryError):
        cause = cause.__cause__ or cause.__context__
    if cause:
        kind = "out of memory"
    elif not isinstance(error, ShardmillError):
        kind = type(error).__name__
    elif 0 < len(str(error)) <= _LONGEST_MESSAGE:
        return REFUSED
    else:
        kind = "unclear message"
    lines = traceback.format_exception(cause or error, limit=-12, chain=False)
    return "\n".join([kind, *(line.rstrip()[:300] for line in lines)])
