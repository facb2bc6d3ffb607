import threading

import pytest

from kindof import KindofError
from kindof.system.concurrency import map_threaded


def test_items_run_concurrently_and_results_keep_input_order():
    barrier = threading.Barrier(3, timeout=30)

    def wait_for_peers(item):
        barrier.wait()
        return item

    assert list(map_threaded(wait_for_peers, range(9), 3)) == list(range(9))


def test_iterator_error_is_raised_after_preceding_results():
    def generate_items():
        yield from range(5)
        raise KindofError("truncated")

    results = []
    with pytest.raises(KindofError, match="truncated"):
        results.extend(map_threaded(lambda item: -item, generate_items(), 3))
    assert results == [0, -1, -2, -3, -4]
