import io

import numpy as np
import pytest
from PIL import Image

from support.models import tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def photos():
    """Smooth random pictures of uneven sizes, as PNG bytes."""
    rng = np.random.default_rng(0)
    encoded = []
    for size in rng.integers(40, 100, (12, 2)).tolist():
        file = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize(size).save(file, "PNG")
        encoded.append(file.getvalue())
    return encoded
