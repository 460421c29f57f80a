import contextlib
import sys

import pytest
from fuzz.harness import Sandbox


@pytest.fixture(scope="session")
def sandbox():
    if sys.platform != "linux":
        pytest.skip("needs Linux's cap on a process's address space")
    with contextlib.closing(Sandbox()) as sandbox:
        yield sandbox
