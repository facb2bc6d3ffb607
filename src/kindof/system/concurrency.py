"""Threaded iteration with bounded queues, so that memory use is constant."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import TypeVar

from kindof.system.threads import get_thread_limit

T = TypeVar("T")
R = TypeVar("R")

_QUEUE_SIZE = 2
_JOIN_TIMEOUT_SECONDS = 1


def prefetch(items: Generator[T]) -> Generator[T]:
    """Yield `items` in order, while a background thread produces the next ones."""
    with closing(items), ThreadPoolExecutor(1) as executor:
        pending = deque(executor.submit(items.__next__) for _ in range(_QUEUE_SIZE))
        try:
            while not isinstance(pending[0].exception(), StopIteration):
                item = pending.popleft().result()
                pending.append(executor.submit(items.__next__))
                yield item
        finally:
            executor.shutdown(cancel_futures=True)


def map_threaded(function: Callable[[T], R], items: Iterable[T], thread_count: int) -> Generator[R]:
    """Yield `function(item)` in order, using `thread_count` threads. The caller's thread iterates `items`."""
    thread_count = min(thread_count, get_thread_limit() or thread_count)
    if thread_count == 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()

    def submit_items() -> Iterator[Future[R]]:
        try:
            yield from (executor.submit(function, item) for item in items)
        except Exception as error:  # re-raised after the preceding results
            failed: Future[R] = Future()
            failed.set_exception(error)
            yield failed

    with ThreadPoolExecutor(thread_count) as executor:
        try:
            for future in submit_items():
                pending.append(future)
                if len(pending) > thread_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)


@contextmanager
def consume_in_background(function: Callable[[T], object]) -> Iterator[Callable[[T], None]]:
    """Yield a callable that queues `function(item)` on a background thread. Exiting waits for all calls."""
    pending: deque[Future[object]] = deque()

    def submit_item(item: T) -> None:
        pending.append(executor.submit(function, item))
        if len(pending) > _QUEUE_SIZE:
            pending.popleft().result()

    with ThreadPoolExecutor(1) as executor:
        yield submit_item
    for future in pending:
        future.result()


def iterate_latest(items: Generator[T], timeout: float) -> Generator[T]:
    """Yield the most recent of `items`, dropping those produced while the caller was busy.

    Raises:
        TimeoutError: No item arrived within `timeout` seconds.
    """
    latest: deque[T] = deque(maxlen=1)
    completion: Future[None] = Future()
    condition = threading.Condition()
    stop_event = threading.Event()

    def produce_items() -> None:
        try:
            with closing(items):
                for item in items:
                    if stop_event.is_set():
                        break
                    with condition:
                        latest.append(item)
                        condition.notify()
            completion.set_result(None)
        except BaseException as error:
            completion.set_exception(error)
        with condition:
            condition.notify()

    thread = threading.Thread(target=produce_items, daemon=True)  # a stalled source must not block exit
    thread.start()
    try:
        while True:
            with condition:
                if not condition.wait_for(lambda: latest or completion.done(), timeout):
                    raise TimeoutError
                if not latest:
                    return completion.result()
                item = latest.pop()
            yield item
    finally:
        stop_event.set()
        thread.join(_JOIN_TIMEOUT_SECONDS)
