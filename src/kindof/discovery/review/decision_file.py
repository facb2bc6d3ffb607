"""A file of review decisions: locking, atomic writes, reloading after external edits, and undo."""

import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kindof.errors import KindofError, translate_read_errors
from kindof.system.filesystem import create_path_lock, write_atomically

_MAX_UNDO_DEPTH = 100

Decisions = dict[Hashable, Any]  # an absent key equals None


class ReviewItemNotFound(KindofError):
    """The requested group, crop, finding or image number does not exist."""


class ReviewConflict(KindofError):
    """Another client has changed the item that a decision applies to."""


@dataclass(frozen=True, eq=False)  # a repeated decision is a separate entry of the history
class Change:
    """One decision, with the values that it replaced and wrote."""

    description: str
    item: int  # the number of the group or finding
    client: str | None
    before: Decisions
    after: Decisions


class DecisionFile(ABC):
    """The decisions stored in `path`. Safe for concurrent threads and processes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.directory = path.parent
        self._thread_lock = threading.RLock()
        self._process_lock = create_path_lock(path)
        self._history: deque[Change] = deque(maxlen=_MAX_UNDO_DEPTH)
        self._client: str | None = None
        self._decisions: Decisions = {}
        self._load()

    @property
    def can_undo(self) -> bool:
        return self.find_latest_change() is not None

    @contextmanager
    def lock(self, client: str | None = None) -> Iterator[None]:
        """Block other writers. In the block, decisions belong to `client`, and `undo` reverts only those."""
        with self._thread_lock, self._process_lock:
            self._refresh()
            outer_client = self._client
            self._client = client or outer_client
            try:
                yield
            finally:
                self._client = outer_client

    def find_latest_change(self) -> Change | None:
        """Return the decision that `undo` would revert, if there is one."""
        with self._thread_lock:
            return next((c for c in reversed(self._history) if self._client in (None, c.client)), None)

    def undo(self) -> Change:
        """Revert the latest decision, and return it.

        Raises:
            KindofError: There is none since the last external edit, or another client has replaced it.
        """
        with self.lock():
            change = self.find_latest_change()
            if change is None:
                raise KindofError("there is nothing to undo")
            if any(self._decisions.get(key) != value for key, value in change.after.items()):
                self._history.remove(change)
                raise ReviewConflict(f"another page has replaced the decision to {change.description}")
            self._write(self._decisions | change.before)
            self._history.remove(change)
            return change

    @abstractmethod
    def _read_decisions(self) -> Decisions:
        """Read and validate the file."""

    @abstractmethod
    def _encode_decisions(self, decisions: Decisions) -> bytes:
        """Return the content of the file with `decisions`."""

    def _read_signature(self) -> object:
        """Return a value that changes whenever the file does."""
        return read_file_signature(self.path)

    def _save_change(self, description: str, item: int, values: Mapping[Any, Any]) -> None:
        """Write `values` as one undoable decision. The caller holds `lock`."""
        after = {key: value for key, value in values.items() if self._decisions.get(key) != value}
        if after:
            before = {key: self._decisions.get(key) for key in after}
            self._write(self._decisions | after)
            self._history.append(Change(description, item, self._client, before, after))

    def _write(self, decisions: Decisions) -> None:
        with (
            translate_read_errors(f"{self.path} cannot be saved"),
            write_atomically(self.path) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            file.write(self._encode_decisions(decisions))
            file.flush()
            os.fsync(file.fileno())
        self._load()

    def _refresh(self) -> None:
        """Reload the file after an external edit, so that no edit is overwritten."""
        with self._thread_lock:
            if self._read_signature() != self._signature:
                self._load()
                self._history.clear()

    def _load(self) -> None:
        signature = self._read_signature()
        self._decisions = self._read_decisions()
        self._signature = signature  # set last, so that an invalid file is reported on every access


def read_file_signature(path: Path) -> tuple[int, ...]:
    """Return the inode, modification time and size of `path`. Raises `KindofError` if it is unreadable."""
    with translate_read_errors(path):
        status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size
