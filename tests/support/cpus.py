"""Compiling as if this CPU had fewer instructions."""

import contextlib
import re

import pytest

from shardmill import machine_code


@contextlib.contextmanager
def cpu_without(features, *compilers):
    """`features` is a pattern. `compilers` are cached functions, which forget their code on both sides."""
    listed = machine_code._feature_list()
    fewer = re.sub(rf"\+(?=[^,]*({features}))", "-", listed)
    if fewer == listed:
        pytest.skip(f"needs a CPU with {features}")

    def forget():
        for cached in (machine_code.host_features, *compilers):
            cached.cache_clear()

    forget()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(machine_code, "_feature_list", lambda: fewer)
            yield
    finally:
        forget()
