import pytest

from support.models import tiny_model
from support.pictures import image_folder


@pytest.fixture(autouse=True)
def _on_the_shared_server(prefect_server):
    pass


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def photos(tmp_path):
    return image_folder(tmp_path / "photos", {"cat": 12, "dog": 8, "owl": 4})


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"
