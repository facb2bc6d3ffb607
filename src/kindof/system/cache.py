"""The on-disk cache: keys, checksummed entries, eviction, listing and clearing."""

import os
import re
import threading
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kindof.errors import KindofError
from kindof.system import filesystem
from kindof.system.filesystem import compute_cache_key, get_cache_directory
from kindof.system.progress import log

CACHE_KINDS = {
    "compiled": "models and backbones, compiled for this CPU",
    "features": "the backbone's features of training images",
    "mined": "the boxes that training runs mined",
    "proposals": "the boxes of Selective Search and of the teachers",
    "text": "the embeddings of text outside the shipped vocabulary",
}
MAX_BYTES_PER_KIND = 2 * 10**9  # except `features`, whose limit is `--cache-gb`

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# `KINDOF_CACHE` may also contain the user's files, so only names that match are counted or deleted.
_WARNING_LOCK = threading.Lock()
_ENTRY_PATTERN = re.compile(
    rf"[0-9a-f]{{32}}\.(kindof|features)|[\w-]+-[0-9a-f]{{32}}\.blob|{filesystem.PARTIAL_FILE_PATTERN.pattern}"
)


class CacheUsage(NamedTuple):
    """The disk usage of one kind of cache entry."""

    directory: Path
    file_count: int
    size_bytes: int


def compute_source_digest(*module_names: str) -> str:
    """Hash source code for a cache key, so that editing the code invalidates the results that it computed.

    Args:
        module_names: Modules or packages under `kindof`, such as "networks" or "portable.box_ops".

    Raises:
        ModuleNotFoundError: A name matches no source file, so the key would not depend on that code.
    """
    digests: list[str] = []
    for name in module_names:
        base = _PACKAGE_DIRECTORY.joinpath(*name.split("."))
        paths = sorted([*base.rglob("*.py"), *base.parent.glob(f"{base.name}.py")])
        if not paths:
            raise ModuleNotFoundError(f"a cache key depends on kindof.{name}, which has no source file")
        digests.extend(map(filesystem.compute_file_digest, paths))
    return compute_cache_key(*digests)


def get_cache_path(kind: str, *key_parts: object) -> Path:
    """Return the path of the entry of `kind` that `key_parts` identify."""
    return get_cache_directory(kind) / f"{compute_cache_key(*key_parts)}.kindof"


def list_cache_entries(directory: Path) -> dict[Path, os.stat_result]:
    """Return the `stat` of each cache entry in `directory`. `st_mtime` is the time of last use."""
    return filesystem.stat_matching_files(directory, _ENTRY_PATTERN)


def evict_entries(entries: dict[Path, os.stat_result], excess_bytes: float) -> None:
    """Delete the least recently used `entries` until `excess_bytes` are freed."""
    for path in sorted(entries, key=lambda path: entries[path].st_mtime):
        if excess_bytes <= 0:
            break
        with suppress(OSError):
            path.unlink()
        excess_bytes -= entries[path].st_size


def touch_entry(path: Path) -> None:
    """Mark the entry at `path` as recently used."""
    with suppress(OSError):
        os.utime(path)


def write_cache_entry(path: Path, content: bytes | memoryview) -> bool:
    """Write `content` and its checksum to `path`. Return False if the cache is full or read-only."""
    if path.parent != get_cache_directory("features"):
        _enforce_size_limit(path.parent, filesystem.get_monotonic_hour())
    try:
        with filesystem.write_atomically(path) as partial_path, partial_path.open("wb") as file:
            file.write(content)
            file.write(_compute_checksum(path, content))
    except (OSError, KindofError):
        with _WARNING_LOCK:  # `cache` lets concurrent first calls all run
            _warn_unwritable_once(get_cache_directory())
        return False
    return True


def read_cache_entry(path: Path) -> memoryview | None:
    """Return the content of the entry at `path`, or None if it is missing or corrupt."""
    try:
        stored = memoryview(np.fromfile(path, dtype=np.uint8).data)
    except OSError:
        return None
    touch_entry(path)
    return stored[:-4] if stored[-4:] == _compute_checksum(path, stored[:-4]) else None


def list_cache() -> dict[str, CacheUsage]:
    """Return the disk usage of each kind of cache entry."""
    usage = {}
    for kind in CACHE_KINDS:
        sizes = [stat.st_size for stat in list_cache_entries(get_cache_directory(kind)).values()]
        usage[kind] = CacheUsage(get_cache_directory(kind), len(sizes), sum(sizes))
    return usage


def clear_cache(kinds: str | Iterable[str] = ()) -> dict[str, CacheUsage]:
    """Delete cache entries, and return the usage that was freed. A running job recomputes what it needs.

    Args:
        kinds: Any of `compiled`, `features`, `mined`, `proposals` and `text`. Defaults to all.

    Raises:
        KindofError: A kind is not one of those.
    """
    requested = [kinds] if isinstance(kinds, str) else list(kinds)
    if invalid := [kind for kind in requested if kind not in CACHE_KINDS]:
        raise KindofError(f"the cache has no '{invalid[0]}'; choose from {', '.join(CACHE_KINDS)}")
    removed = {kind: usage for kind, usage in list_cache().items() if kind in (requested or CACHE_KINDS)}
    for usage in removed.values():
        for path in list_cache_entries(usage.directory):
            path.unlink(missing_ok=True)
    return removed


def _compute_checksum(path: Path, content: bytes | memoryview) -> bytes:
    """Return the CRC-32 of the file name and `content`, so that a renamed entry is invalid."""
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(4)


@cache
def _enforce_size_limit(directory: Path, _hour: int) -> None:
    """Evict entries of `directory` unused for a day, until it is within `MAX_BYTES_PER_KIND`."""
    entries = list_cache_entries(directory)
    cutoff_time = time.time() - filesystem.SECONDS_PER_DAY
    idle_entries = {path: stat for path, stat in entries.items() if stat.st_mtime < cutoff_time}
    evict_entries(idle_entries, sum(stat.st_size for stat in entries.values()) - MAX_BYTES_PER_KIND)


@cache
def _warn_unwritable_once(directory: Path) -> None:
    hint = "free some space, or set KINDOF_CACHE"
    log.warning("The cache %s is full or read-only, so work will be repeated; %s.", directory, hint)
