"""Progress reporting on standard error, enabled when the `kindof` logger is at INFO."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")
ProgressCallback = Callable[[str, int, int], None]
"""Receives a stage's description, its completed step count and its total step count."""

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
log = logging.getLogger("kindof")

_LOG_INTERVAL_SECONDS = 30
_callback: ContextVar[ProgressCallback | None] = ContextVar("callback", default=None)


@contextmanager
def redirect_progress(callback: ProgressCallback) -> Iterator[None]:
    """Send this thread's progress to `callback` instead of the terminal, within the block."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


def track_progress(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `items`, showing progress toward `total` as a bar in a terminal, or as periodic log lines."""
    if callback := _callback.get():
        callback(description, 0, total)
        for completed, item in enumerate(items, 1):
            yield item
            callback(description, completed, total)
        return
    if console.is_terminal and log.isEnabledFor(logging.INFO):
        columns = TextColumn(description), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(*columns, TextColumn("left"), console=console, transient=True) as bar:
            yield from bar.track(items, total)
        return
    start_time = last_log_time = time.monotonic()
    for completed, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - last_log_time > _LOG_INTERVAL_SECONDS:
            remaining = timedelta(seconds=round((now - start_time) / completed * (total - completed)))
            log.info("%s: %d/%d, %s left", description, completed, total, remaining)
            last_log_time = now
