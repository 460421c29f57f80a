import tarfile

from hypothesis import given
from hypothesis import strategies as st

from shardmill.formats.webdataset import tar_header


@given(st.text("0123456789abcdef-.jpg", min_size=1, max_size=100), st.integers(0, 8**11 - 1))
def test_a_header_is_the_one_that_tarfile_writes(name, size):
    info = tarfile.TarInfo(name)
    info.size = size
    assert tar_header(name.encode(), size) == info.tobuf(tarfile.USTAR_FORMAT)
