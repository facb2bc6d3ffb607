"""Directory listings, digests, atomic writes and file locks."""

import errno
import hashlib
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

import filelock
import platformdirs

from kindof.errors import KindofError, translate_read_errors

PathLike = str | os.PathLike[str]

SECONDS_PER_DAY = 86_400
PARTIAL_FILE_PATTERN = re.compile(r"\.partial-[0-9a-f]{32}(\.[^.]+)?")
_VOLUME_METADATA_NAMES = ("lost+found", "System Volume Information")  # unreadable on most volumes
_DISK_FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def is_ignored_name(name: str) -> bool:
    """Return whether the entry `name` is hidden, or is metadata of macOS, Synology or Windows."""
    return (
        name.startswith(".")
        or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
        or name in _VOLUME_METADATA_NAMES
    )


def list_files(directory: Path, unreadable: list[Path] | None = None) -> list[Path]:
    """List the files under `directory` recursively, sorted, following symlinks and skipping ignored names.

    Directories that cannot be listed are appended to `unreadable`. A dangling symlink is listed as a file.
    """
    files: list[Path] = []
    ancestors_by_directory: dict[Path, frozenset[str]] = {Path(directory): frozenset()}
    on_error = None if unreadable is None else lambda error: unreadable.append(Path(error.filename))
    for root, subdirectories, names in os.walk(directory, onerror=on_error, followlinks=True):
        real_path = os.path.realpath(root)
        ancestors = ancestors_by_directory.pop(Path(root))
        if real_path in ancestors:  # a symlink cycle
            subdirectories.clear()
            continue
        subdirectories[:] = [name for name in subdirectories if not is_ignored_name(name)]
        ancestors_by_directory.update({Path(root, name): ancestors | {real_path} for name in subdirectories})
        files += [Path(root, name) for name in names if not is_ignored_name(name)]
    return sorted(files)


def stat_matching_files(directory: Path, pattern: re.Pattern[str]) -> dict[Path, os.stat_result]:
    """Return the `stat` of each file directly in `directory` whose whole name matches `pattern`."""
    stats = {}
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # deleted by a concurrent run
                if pattern.fullmatch(entry.name) and not entry.is_dir(follow_symlinks=False):
                    stats[Path(entry)] = entry.stat(follow_symlinks=False)
    return stats


def get_cache_directory(kind: str = "") -> Path:
    """Return the cache's root (`KINDOF_CACHE`, if set), or its subdirectory for `kind`. It may not exist."""
    return Path(os.environ.get("KINDOF_CACHE") or platformdirs.user_cache_dir("kindof"), kind).expanduser()


def compute_cache_key(*parts: object) -> str:
    """Return a 32-digit hexadecimal hash of the `repr` of `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def compute_file_digest(path: Path) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def check_file_unchanged(path: Path, expected_digest: str) -> None:
    """Raise `KindofError` if `path` no longer has `expected_digest`. Call it after reading the file."""
    with translate_read_errors(path):
        if compute_file_digest(path) != expected_digest:
            raise KindofError(
                f"{path} changed during the run; restore it and --resume, or restart with --overwrite"
            )


def check_output_files(paths: Iterable[Path], overwrite: bool) -> None:
    """Raise `KindofError` if one of `paths` is a directory or, unless `overwrite`, a non-empty file."""
    for path in paths:
        if path.is_dir():
            raise KindofError(f"{path} is a directory; specify a file path")
        if path.is_file() and path.stat().st_size and not overwrite:
            raise KindofError(f"{path} already exists; choose another name, or add --overwrite")


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Re-raise a disk-full error as a `KindofError` that names `path`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # PyTorch wraps the OSError
        if not (isinstance(cause, OSError) and cause.errno in _DISK_FULL_ERRNOS):
            raise
        raise KindofError(
            f"not enough disk space to write {path} ({cause.strerror}); free some space, for example with"
            " `kindof cache clear`, and rerun the command (train and learn continue with --resume)"
        ) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` when the block succeeds."""
    partial_path = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_stale_partial_files(path.parent, get_monotonic_hour())
        try:
            yield partial_path
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path, min_age_seconds: float) -> None:
    """Delete the temporary files of `write_atomically` in `directory` older than `min_age_seconds`."""
    for path, stat in stat_matching_files(directory, PARTIAL_FILE_PATTERN).items():
        if not min_age_seconds or time.time() - stat.st_mtime > min_age_seconds:
            with suppress(OSError):
                path.unlink()


def get_monotonic_hour() -> int:
    """Return the monotonic clock in hours, for use as a memoization key that expires hourly."""
    return int(time.monotonic() // 3600)


@cache
def _remove_stale_partial_files(directory: Path, _hour: int) -> None:
    remove_partial_files(directory, SECONDS_PER_DAY)


@contextmanager
def stage_output_directory(
    output_directory: Path, marker_name: str, stale_names: Iterable[str] = ()
) -> Iterator[Path]:
    """Yield a staging directory, whose entries move to `output_directory` when the block succeeds.

    Args:
        output_directory: The destination, on which the caller holds `lock_output_directory`.
        marker_name: The file that marks the output as complete. It is deleted first and moved last.
        stale_names: Other entries to delete from the destination.
    """
    destination = output_directory.resolve()
    # An existing destination may be a mount point, or have a read-only parent, so staging happens inside it.
    # The name is fixed, so that the next run deletes what a killed run left.
    staging = (destination if destination.exists() else destination.parent) / f".partial-{destination.name}"
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        yield staging
        for path in list_files(staging):  # without fsync, a power failure could lose both versions
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if not destination.exists():
            staging.rename(destination)
            return
        for stale_path in (destination / name for name in (marker_name, *stale_names)):
            if stale_path.is_dir() and not stale_path.is_symlink():
                shutil.rmtree(stale_path)
            else:
                stale_path.unlink(missing_ok=True)
        for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == marker_name):
            entry.replace(destination / entry.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def create_path_lock(path: Path) -> filelock.BaseFileLock:
    """Return a blocking, reentrant inter-process lock for `path`. Its lock file is in the cache."""
    return filelock.FileLock(get_cache_directory("locks") / f"{compute_cache_key(path.resolve())}.kindof")


@contextmanager
def hold_lock(lock_file: PathLike, conflict_message: str) -> Iterator[None]:
    """Lock `lock_file` for the block. Raises `KindofError(conflict_message)` if it is already locked."""
    try:
        lock = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise KindofError(conflict_message) from None
    with lock:
        yield


def lock_open_file(stream: IO[Any], conflict_message: str) -> None:
    """Lock `stream` until it is closed. Raises `KindofError(conflict_message)` if it is already locked."""
    with suppress(OSError):  # a file system without locks
        # Windows locks are mandatory, and would block readers of the file.
        if sys.platform != "win32" and not filelock.lock_descriptor(stream.fileno(), blocking=False):
            raise KindofError(conflict_message)


@contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Lock `output_directory` against other runs, without creating it.

    Raises:
        KindofError: It is a file or is already locked, the cache is read-only, or the disk fills.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise KindofError(f"{output_directory} is a file; --out takes a directory")
    lock_file = Path(create_path_lock(output_directory).lock_file)
    conflict_message = f"another run is writing {output_directory}; wait for it, or choose another --out"
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(lock_file, conflict_message))
        except OSError as error:
            cause = f"the cache {get_cache_directory()} cannot be written ({error.strerror})"
            raise KindofError(f"{cause}; set KINDOF_CACHE to another directory") from error
        try:
            remove_partial_files(output_directory, min_age_seconds=0)
            with translate_write_errors(output_directory):
                yield
        finally:
            with suppress(OSError):  # Windows cannot unlink an open file; filelock deletes it there
                lock_file.unlink()
