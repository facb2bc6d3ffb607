"""Resolving a teacher to a fixed revision."""

from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from kindof.errors import translate_read_errors
from kindof.networks.backbones.pretrained import compute_directory_revision
from kindof.system.hub import find_cached_snapshot, format_download_error

_FILE_NAMES = ["config.json", "model.safetensors"]


class TeacherSource(NamedTuple):
    """The local files of a teacher."""

    directory: Path
    revision: str  # a commit, or a digest of the directory's files


def resolve_teacher(name: str, advice: str) -> TeacherSource:
    """Return the files of the directory or the `id@revision` `name`. Raises `KindofError` if unavailable."""
    directory = Path(name).expanduser()
    if directory.is_dir():
        return TeacherSource(directory, compute_directory_revision(directory))
    repo_id, _, revision = name.partition("@")
    with translate_read_errors(f"{format_download_error('teacher', repo_id)}, {advice}", Exception):
        snapshot = find_cached_snapshot(repo_id, _FILE_NAMES, revision or None)
        if snapshot is None:
            snapshot = Path(snapshot_download(repo_id, revision=revision or None, allow_patterns=_FILE_NAMES))
    return TeacherSource(snapshot, snapshot.name)
