import numpy  # noqa: F401  # loads BLAS
from threadpoolctl import threadpool_info, threadpool_limits

from kindof.system.blas import use_one_blas_thread


def get_min_thread_count():
    return min(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


def test_limit_is_restored_when_the_last_of_overlapping_blocks_ends():
    with threadpool_limits(2, "blas"):
        first, second = use_one_blas_thread(), use_one_blas_thread()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_min_thread_count() == 1
        second.__exit__(None, None, None)
        assert get_min_thread_count() == 2
