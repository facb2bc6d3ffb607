"""Running small matrix products without BLAS's thread pool."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limit = ExitStack()
_active_block_count = 0


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def use_one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread while any thread of the process is within this block.

    After a product, OpenBLAS's threads spin for tens of milliseconds, on the cores that the model needs.
    """
    global _active_block_count
    with _lock:
        if not _active_block_count:
            _limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _active_block_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_block_count -= 1
            if not _active_block_count:
                _limit.close()
