"""The process-wide thread limit of the commands that train or export a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar, cast

from kindof.errors import KindofError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_thread_limit: int | None = None


def get_thread_limit() -> int | None:
    """Return the limit of the innermost active `limit_threads`, if any."""
    return _thread_limit


@contextmanager
def limit_threads(thread_count: int | None) -> Iterator[None]:
    """Limit PyTorch, BLAS, OpenVINO and kindof's own thread pools to `thread_count` within the block.

    None keeps the current limit. Raises `KindofError` if `thread_count` is below 1.
    """
    global _thread_limit
    if thread_count is None:
        yield
        return
    if thread_count < 1:
        raise KindofError(f"--threads must be 1 or more, not {thread_count}")
    import torch
    from threadpoolctl import threadpool_limits

    previous_limit = _thread_limit
    previous_torch_count = torch.get_num_threads()
    _thread_limit = thread_count
    try:
        with threadpool_limits(thread_count):
            torch.set_num_threads(thread_count)
            yield
    finally:
        _thread_limit = previous_limit
        torch.set_num_threads(previous_torch_count)


def apply_threads_argument(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate `function` to run within `limit_threads` of its keyword-only argument `threads`."""

    @wraps(function)
    def run_with_limit(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        with limit_threads(cast(int | None, keywords.get("threads"))):
            return function(*arguments, **keywords)

    return run_with_limit
