"""Atomic writes and file locks."""

import os
import sys
import time

import pytest

from kindof import KindofError
from kindof.system.filesystem import create_path_lock, hold_lock, lock_open_file, write_atomically

KEY = "0123456789abcdef" * 2


def test_atomic_write_deletes_only_stale_partial_files(tmp_path):
    ages_in_days = {f".partial-{KEY}.jpg": 2, f".partial-{KEY}.csv": 0, ".partial-thesis.tex": 2}
    for name, age_days in ages_in_days.items():
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - age_days * 86_400,) * 2)
    with write_atomically(tmp_path / "a.txt") as partial_path:
        partial_path.touch()
    assert {path.name for path in tmp_path.iterdir()} == {
        "a.txt",
        f".partial-{KEY}.csv",
        ".partial-thesis.tex",
    }


def test_lock_file_is_exclusive_until_released(tmp_path):
    lock_file = tmp_path / ".lock"
    with (
        hold_lock(lock_file, "first"),
        pytest.raises(KindofError, match="second"),
        hold_lock(lock_file, "second"),
    ):
        pass
    with hold_lock(lock_file, "third"):
        pass


def test_path_lock_is_reentrant_and_shared_by_equivalent_paths(tmp_path):
    lock = create_path_lock(tmp_path / "a.json")
    with lock, lock, pytest.raises(TimeoutError):
        create_path_lock(tmp_path / "other/../a.json").acquire(blocking=False)
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="open files are not locked on Windows")
def test_open_file_is_locked_until_closed(tmp_path):
    path = tmp_path / "predictions.jsonl"
    path.write_text("content")
    with path.open("a") as second:
        with path.open("a") as first:
            lock_open_file(first, "first")
            with pytest.raises(KindofError, match="second"):
                lock_open_file(second, "second")
        lock_open_file(second, "second")
    assert path.read_text() == "content"
