import itertools

import pytest

from shardmill.threads import thread_map

each_pool = pytest.mark.parametrize("threads", [None, 3])


@each_pool
def test_results_keep_the_order_of_the_items(threads):
    assert list(thread_map(str, range(500), threads)) == [str(number) for number in range(500)]


@each_pool
def test_an_endless_input_is_taken_only_as_results_are(threads):
    assert list(itertools.islice(thread_map(abs, itertools.count(), threads), 3)) == [0, 1, 2]


@each_pool
def test_an_error_reaches_the_caller_after_the_results_before_it(threads):
    results = thread_map(lambda number: 6 // number, [3, 2, 0, 1], threads)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)
