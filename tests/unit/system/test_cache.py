"""Cache listing, eviction and source digests. The user's files in the cache directory are never deleted."""

import os
import time

import pytest
from support.samples import write_files

import kindof
from kindof import KindofError
from kindof.cli import run_command
from kindof.system import cache
from kindof.system.cache import compute_source_digest, get_cache_path, read_cache_entry, write_cache_entry
from kindof.system.filesystem import lock_output_directory

KEY = "0123456789abcdef" * 2
USER_FILES = dict.fromkeys(
    ("notes.txt", f"{KEY}.kindof", "compiled/a.blob", f"features/{KEY}", "features/own/a.npy"), "user data"
)


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    """A cache directory that already contains a user's files."""
    monkeypatch.setenv("KINDOF_CACHE", str(tmp_path))
    return write_files(tmp_path, USER_FILES)


def list_relative_paths(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def write_old_file(path, age_days, size=10):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (time.time() - age_days * 86_400,) * 2)
    return path


def test_list_and_clear_ignore_user_files_and_locks(cache_root, capsys):
    write_cache_entry(get_cache_path("features", 1), bytes(1996))
    write_cache_entry(get_cache_path("mined", 1), bytes(6))
    write_cache_entry(cache_root / f"compiled/model-{KEY}.blob", bytes(16))
    write_old_file(cache_root / f"features/.partial-{KEY}.kindof", age_days=0, size=500)
    counts = {kind: (usage.file_count, usage.size_bytes) for kind, usage in kindof.list_cache().items()}
    assert counts == {
        "compiled": (1, 20),
        "features": (2, 2500),
        "mined": (1, 10),
        "proposals": (0, 0),
        "text": (0, 0),
    }
    assert run_command(["cache"]) == 0
    assert "features 2 2.5 kB" in " ".join(capsys.readouterr().out.split())

    with pytest.raises(KindofError, match="the cache has no 'own'; choose from compiled, features"):
        kindof.clear_cache(["mined", "own"])
    assert kindof.clear_cache("mined") == {"mined": (cache_root / "mined", 1, 10)}
    with lock_output_directory(cache_root / "out"):
        assert run_command(["cache", "clear"]) == 0
        with (
            pytest.raises(KindofError, match="another run is writing"),
            lock_output_directory(cache_root / "out"),
        ):
            pass
    assert "Removed 3 files, 2.5 kB." in capsys.readouterr().err
    assert list_relative_paths(cache_root) == USER_FILES.keys()


def test_eviction_deletes_oldest_entries_and_no_user_files(cache_root):
    old, new = (write_old_file(get_cache_path("features", age_days), age_days) for age_days in (2, 1))
    cache.evict_entries(cache.list_cache_entries(old.parent), 5)
    assert (old.exists(), new.exists()) == (False, True)
    cache.evict_entries(cache.list_cache_entries(old.parent), 1e9)
    assert list_relative_paths(cache_root) == USER_FILES.keys()


@pytest.mark.parametrize(("max_bytes", "expected"), [(40, "abcd"), (30, "abd"), (0, "ad")])
def test_idle_entries_are_evicted_above_the_size_limit(cache_root, monkeypatch, max_bytes, expected):
    monkeypatch.setattr(cache, "MAX_BYTES_PER_KIND", max_bytes)
    ages = {"a": 0.5, "b": 5, "c": 9, "d": 99}
    paths = {
        name: write_old_file(cache_root / f"compiled/{name}-{KEY}.blob", age) for name, age in ages.items()
    }
    read_cache_entry(paths["d"])
    write_cache_entry(cache_root / f"compiled/new-{KEY}.blob", b"")
    assert "".join(name for name, path in paths.items() if path.exists()) == expected


@pytest.mark.parametrize(
    ("name", "edited_path", "is_invalidated"),
    [
        ("package", "package/module.py", True),
        ("package", "package/nested/module.py", True),
        ("package.module", "package/module.py", True),
        ("package.module", "package/nested/module.py", False),
    ],
)
def test_source_digest_depends_on_the_named_code(tmp_path, monkeypatch, name, edited_path, is_invalidated):
    monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", tmp_path)
    write_files(tmp_path, {"package/module.py": "", "package/nested/module.py": ""})
    original_digest = compute_source_digest(name)
    write_files(tmp_path, {edited_path: "edited = True"})
    assert (compute_source_digest(name) != original_digest) == is_invalidated


def test_source_digest_rejects_a_name_that_matches_no_file():
    with pytest.raises(ModuleNotFoundError, match=r"kindof\.system\.missing"):
        compute_source_digest("system.cache", "system.missing")
