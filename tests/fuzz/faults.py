"""A parser with every fault that the harness must catch."""

import ctypes
import threading

from shardmill.errors import InputError


def parse(data, _):
    if data == b"refuse":
        raise InputError("the file is bad; fix it.")
    if data == b"ramble":
        raise InputError("the file is bad" * 1000)
    if data == b"raise":
        raise KeyError(data)
    if data == b"crash":
        ctypes.string_at(0)
    if data == b"spin":  # in C, where no Python signal handler would run
        sum(range(10**15))
    if data == b"wait":
        threading.Event().wait()
    if data == b"swell":
        bytes(2 << 30)
    if data == b"swell and refuse":
        try:
            bytes(2 << 30)
        except MemoryError:
            raise InputError("the file is bad; fix it.") from None
