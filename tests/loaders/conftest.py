import pytest

from support.versions import GENERAL_FORMATS, labelled, output, publish


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    """The folder of a version with 50 samples in train and 7 in val, in every general format."""
    samples = labelled(50) + labelled(7, split="val", start=50)
    outputs = [output(format, shard_size="40KB") for format in GENERAL_FORMATS]
    return publish(tmp_path_factory.mktemp("store"), samples, outputs).uri
