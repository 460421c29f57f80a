import functools

import pytest

from support.sources import listed


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def list_(store):
    return functools.partial(listed, store)
