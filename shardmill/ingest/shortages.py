"""What this machine may run out of. A shortage ends the part, and is no fault of a host or an image."""

import errno
import os
import sys
import tempfile

from shardmill.errors import ShardmillError

_FIXES = {
    errno.EMFILE: "raise `ulimit -n`, or lower download.connections",
    errno.ENFILE: "close other programs, or lower download.connections",
    errno.EADDRNOTAVAIL: "it has no free port; lower download.connections",
    errno.EADDRINUSE: "it has no free port; lower download.connections",
    errno.ENOBUFS: "lower download.connections",
    errno.ENOMEM: "free some memory, or lower compute.workers",
    errno.ENOSPC: "free some space in {folder}, or set TMPDIR",
    errno.EDQUOT: "free some space in {folder}, or set TMPDIR",
}
# A connection may hold a socket, an idle socket and a file for a long body. The run needs others too.
_FILES_PER_CONNECTION = 5
_FILES_BESIDE = 384


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _FIXES


def shortage_error(error: OSError) -> ShardmillError:
    code = error.errno or errno.ENOMEM
    fix = _FIXES[code].format(folder=tempfile.tempdir or "the temporary folder")
    return ShardmillError(f"This machine ran out of a resource ({os.strerror(code)}); {fix}, and run again.")


def connections_allowed(wanted: int) -> int:
    """How many connections the limit on open files has room for, once it is raised as far as they need."""
    if sys.platform == "win32":
        return wanted
    import resource

    needed = _FILES_PER_CONNECTION * wanted + _FILES_BESIDE
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    if soft < needed:
        soft = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(1, min(wanted, (soft - len(os.listdir("/dev/fd"))) // _FILES_PER_CONNECTION))
