"""Resolving a Hugging Face id or a directory to a fixed revision, and loading its weights."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import SafetensorError, safe_open

from kindof.config.model_spec import SPEC_FILE, BackboneSpec
from kindof.errors import KindofError, translate_read_errors
from kindof.system.cache import compute_cache_key
from kindof.system.filesystem import compute_file_digest
from kindof.system.hub import find_cached_snapshot, format_download_error

_CONFIG_FILE = "config.json"
_SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json")
_PICKLE_FILE = "pytorch_model.bin"

# The shipped models descend from this revision. The strict recipe's namer and int8 ranges were fitted to it.
DEFAULT_BACKBONE = "facebook/dinov2-small"
DEFAULT_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
_DEFAULT_TENSORS_DIGEST = "51dc6691f595fba76df446e35a8624bf"
_DEFAULT_CONFIG = {  # the settings that affect the features
    "model_type": "dinov2",
    "hidden_size": 384,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
}


class PretrainedSource(NamedTuple):
    """A pretrained model at a fixed revision."""

    id: str  # a Hugging Face id or an absolute path
    revision: str  # a commit, or a digest of the directory's files
    config: Any


def resolve_pretrained(name: str, suggestion: str) -> PretrainedSource:
    """Resolve the id or directory `name`. Raises a `KindofError` that recommends `suggestion` if missing."""
    import transformers  # takes seconds, and `learn` rarely needs it

    directory = Path(name).expanduser()
    if directory.is_dir():
        name = str(directory.resolve())
        is_default = _is_default_backbone(directory)
        revision = DEFAULT_REVISION if is_default else compute_directory_revision(directory)
    else:
        message = f"{format_download_error('backbone', name)} (the usual one is {suggestion})"
        pinned = DEFAULT_REVISION if name == DEFAULT_BACKBONE else None
        with translate_read_errors(message, Exception):
            cached_directory = find_cached_snapshot(name, [_CONFIG_FILE], pinned)
            directory = cached_directory or Path(hf_hub_download(name, _CONFIG_FILE, revision=pinned)).parent
        revision = directory.name
    with translate_read_errors(f"backbone '{name}'"):
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    return PretrainedSource(name, revision, config)


def load_pretrained(spec: BackboneSpec, safetensors_only: bool = True) -> Any:
    """Load the model of `spec`, or raise `KindofError`. No remote code or pickled code is executed."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    directory = _fetch_weights(spec, safetensors_only)
    hint = "copy it again, or run `hf download --force-download` on its id"
    message = f"the backbone in {directory} is damaged; {hint}"
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # hides the report of a classifier's unused layer
    try:
        with translate_read_errors(message, Exception):
            model, report = transformers.AutoModel.from_pretrained(
                directory,  # with an id, it would ask the hub's conversion service to convert pickled weights
                use_safetensors=safetensors_only or None,
                trust_remote_code=False,
                # Set explicitly, because the config could name remote kernels to download and run.
                attn_implementation="eager" if spec.resnet else "sdpa",
                dtype=torch.float32,
                output_loading_info=True,
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing_keys = [key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")]
    if missing_keys:
        raise KindofError(f"backbone '{spec.id}' has no weights for {min(missing_keys)}; give another")
    return model


def has_revision(directory: Path, revision: str) -> bool:
    """Return whether the backbone in `directory` has `revision`, which is a commit or a digest."""
    if revision == DEFAULT_REVISION:
        return _is_default_backbone(directory)
    return compute_directory_revision(directory) == revision


def _fetch_weights(spec: BackboneSpec, safetensors_only: bool) -> Path:
    """Return the directory that contains `spec.revision`, downloading it if it is not cached."""
    directory = Path(spec.id)
    if directory.is_absolute():
        if has_revision(directory, spec.revision):
            return directory
        raise KindofError(
            f"the backbone that this model was trained on is no longer in {directory};"
            f" restore it, or set backbone.id in {SPEC_FILE} to its new path"
        )
    names = _SAFETENSORS_FILES if safetensors_only else (*_SAFETENSORS_FILES, _PICKLE_FILE)
    downloads = [
        [*_SAFETENSORS_FILES, "model-*.safetensors"],
        *([] if safetensors_only else [[_PICKLE_FILE]]),
    ]
    with translate_read_errors(format_download_error("backbone", spec.id), Exception):
        for name in names:
            if snapshot := find_cached_snapshot(spec.id, [_CONFIG_FILE, name], spec.revision):
                return snapshot
        for patterns in downloads:
            options: dict[str, Any] = {"revision": spec.revision, "allow_patterns": [_CONFIG_FILE, *patterns]}
            directory = Path(snapshot_download(spec.id, **options))
            if any((directory / name).is_file() for name in names):
                return directory
    raise KindofError(f"{format_download_error('backbone', spec.id)}, and that it has {' or '.join(names)}")


def _is_default_backbone(directory: Path) -> bool:
    """Return whether `directory` has the default backbone's settings and tensors, however it was saved."""
    with suppress(OSError, ValueError, TypeError, SafetensorError):
        config = dict(json.loads((directory / _CONFIG_FILE).read_bytes()))
        has_settings = all(config.get(key) == value for key, value in _DEFAULT_CONFIG.items())
        return has_settings and _compute_tensors_digest(directory) == _DEFAULT_TENSORS_DIGEST
    return False


def _compute_tensors_digest(directory: Path) -> str:
    """Return a digest of the tensors in `directory`, which ignores their files' metadata and sharding."""
    digests = {}
    for path in directory.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                digests[name] = hashlib.sha256(file.get_tensor(name).float().numpy().data).hexdigest()
    return compute_cache_key(sorted(digests.items()))


def compute_directory_revision(directory: Path) -> str:
    """Return a digest of the weight files and the config in `directory`."""
    weight_paths = list(directory.glob("*.safetensors")) or list(directory.glob("*.bin"))
    paths = sorted([*weight_paths, *directory.glob(_CONFIG_FILE)])
    return compute_cache_key(*map(compute_file_digest, paths))
