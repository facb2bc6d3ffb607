"""Hugging Face Hub downloads. A cached snapshot is used without opening a connection.

Importing this module disables the telemetry of the hub's client.
"""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from kindof.errors import translate_read_errors

# Not the environment variable, which has no effect once the program has imported `huggingface_hub`.
constants.HF_HUB_DISABLE_TELEMETRY = True

# The client polls a new connection with a timeout in 32-bit milliseconds, and a longer one overflows.
_MAX_TIMEOUT_SECONDS = 2**31 // 1000 - 1
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)


def find_cached_snapshot(repo_id: str, file_names: Sequence[str], revision: str | None = None) -> Path | None:
    """Return the cached snapshot directory of `revision` that contains `file_names`, if there is one.

    `revision` defaults to `main`, or else the newest snapshot: a download by revision records no `main` ref.
    """
    root = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"), "snapshots")
    snapshots = sorted(root.glob("*"), key=lambda path: path.stat().st_mtime, reverse=True)
    if revision is not None:
        snapshots = [path for path in snapshots if path.name == revision]
    elif isinstance(main_file := try_to_load_from_cache(repo_id, file_names[0]), str):
        snapshots.insert(0, Path(main_file).parent)
    return next((path for path in snapshots if all((path / name).is_file() for name in file_names)), None)


def format_download_error(kind: str, name: str) -> str:
    """Return the error message for a `kind` ("model" or "backbone") whose `name` cannot be resolved."""
    return f"{kind} '{name}' is not a directory, and cannot be downloaded; check the name and the network"


def download_model(repo_id: str, spec_file: str, weights_file: str, file_names: Sequence[str]) -> Path:
    """Return the snapshot of `repo_id`, downloading `file_names` if needed. Raises `KindofError` on failure.

    `spec_file` is downloaded last, so that a snapshot with it and `weights_file` is complete.
    """
    with translate_read_errors(format_download_error("model", repo_id), Exception):
        if snapshot := find_cached_snapshot(repo_id, [spec_file, weights_file]):
            return snapshot
        other_names = [name for name in file_names if name != spec_file]
        snapshot = Path(snapshot_download(repo_id, allow_patterns=other_names))
        return Path(hf_hub_download(repo_id, spec_file, revision=snapshot.name)).parent
