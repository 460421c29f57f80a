import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from shardmill.samples.objects import objects_by_rows, objects_of


@given(st.lists(st.sampled_from("abcdex")), st.lists(st.integers(0, 4)))
def test_the_objects_of_some_rows_are_those_that_a_search_finds(owners, rows):
    samples, rows = pa.table({"id": list("abcde")}), np.array(rows, np.int64)
    objects = pa.table({"id": pa.array(owners, pa.string()), "object_id": np.arange(len(owners))})
    assert objects_by_rows(objects, samples)(rows) == objects_of(objects, samples.take(rows))
