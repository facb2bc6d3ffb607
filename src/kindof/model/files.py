"""Finding, reading and writing model directories. Importing this module does not import PyTorch."""

import pkgutil
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from safetensors import SafetensorError, safe_open

from kindof.config import BackboneSpec, ModelSpec, model_spec
from kindof.config.model_spec import NAMER_FILE, SEEN_FILE, SPEC_FILE, WEIGHTS_FILE, describe_damaged_file
from kindof.config.weights import read_weights
from kindof.data import Fingerprint, SeenImage, load_fingerprints, save_fingerprints
from kindof.errors import KindofError, translate_read_errors
from kindof.model.feature_memory import FeatureMemory
from kindof.portable.box_ops import Floats
from kindof.system import distributed
from kindof.system.filesystem import PathLike, stage_output_directory

if TYPE_CHECKING:
    from torch import Tensor

    from kindof.heads import Head
    from kindof.model.module import Model

SHIPPED_MODELS = ("coco", "voc")
MODELS_DIRECTORY = Path(__file__).parents[1] / "models"


def find_model(model: PathLike) -> Path:
    """Return the directory of `model`, or raise `KindofError`.

    `model` is, in order of priority, a shipped name, a model directory or a file in one, or a hub id.
    """
    if model in SHIPPED_MODELS:
        return MODELS_DIRECTORY / str(model)
    path = Path(model).expanduser()
    if (path / SPEC_FILE).is_file():
        return path
    if (path / model_spec.CHECKPOINT_FILE).is_file():
        raise KindofError(f"{model} holds an unfinished run; repeat its command with --resume")
    if path.name in (SPEC_FILE, WEIGHTS_FILE) and path.is_file():
        return path.parent
    if path.exists():
        raise KindofError(f"{model} is not a model: it has no {SPEC_FILE}")
    is_repo_id = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    if not is_repo_id or path.parent.exists():  # a mistyped path is not sent to the hub
        raise KindofError(
            f"no model '{model}'; give {' or '.join(SHIPPED_MODELS)}, a model directory or a Hugging Face id"
        )
    from kindof.system.hub import download_model

    return download_model(str(model), SPEC_FILE, WEIGHTS_FILE, model_spec.MODEL_FILES)


def find_namer(directory: Path, spec: ModelSpec) -> Path | None:
    """Return the namer file in `directory`, else the shipped one for the backbone of `spec`, else None."""
    if not spec.recipe.has_frozen_features:  # a namer is trained on the pretrained backbone's features
        return None
    shipped_path = MODELS_DIRECTORY / "namers" / f"{spec.backbone.revision}.safetensors"
    return next((path for path in (directory / NAMER_FILE, shipped_path) if path.is_file()), None)


def find_quantization_ranges(backbone: BackboneSpec) -> Path | None:
    """Return the file of int8 activation ranges for the stock `backbone`, or None if it has none."""
    path = MODELS_DIRECTORY / "ranges" / f"{backbone.revision}.safetensors"
    return path if path.is_file() else None


def read_ranges(directory: Path) -> dict[str, Floats]:
    """Return the int8 input ranges [3, C] of the model in `directory`, if any, or raise `KindofError`."""
    path = directory / model_spec.RANGES_FILE
    ranges = read_weights(path) if path.is_file() else {}
    if not all(value.shape[:-1] == (3,) and np.isfinite(value).all() for value in ranges.values()):
        raise KindofError(describe_damaged_file(path))
    return ranges


def read_namer_senses(path: Path) -> list[str]:
    """Return the WordNet sense of each output of the namer at `path`. Raises `KindofError` if invalid."""
    message = f"{path} is damaged, or is not a namer"
    with translate_read_errors(message, SafetensorError, KeyError), safe_open(path, "numpy") as file:
        return (file.metadata() or {})["senses"].split()


def read_network_weights(directory: Path) -> dict[str, "Tensor"]:
    """Return the float32 state dict of the network in `directory`. Raises `KindofError` if it is damaged."""
    from safetensors.torch import load_file

    with translate_read_errors(describe_damaged_file(directory / WEIGHTS_FILE), SafetensorError):
        tensors = load_file(directory / WEIGHTS_FILE)
    prefix = "network."
    return {name.removeprefix(prefix): tensors[name].float() for name in tensors if name.startswith(prefix)}


def import_head(head: "type[Head] | str | None") -> "type[Head] | None":
    """Import `head` if it is a `module:Class` string, or raise `KindofError`. It must be trusted input."""
    if not isinstance(head, str):
        return head
    original_path = sys.path
    sys.path = [*original_path, str(Path.cwd())]
    try:
        with translate_read_errors(f"head '{head}'", ImportError, AttributeError):
            return pkgutil.resolve_name(head)
    finally:
        sys.path = original_path


class InheritedArtifacts(NamedTuple):
    """The data that a new model copies from the model that initialized it."""

    namer: bytes | None = None
    training_image_hashes: Sequence[SeenImage] = ()
    directory: Path | None = None  # of that model, whose graphs and int8 ranges are reused

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read and validate the files in `directory`, so that a `KindofError` is raised before training."""
        from kindof.heads.namer import load_namer

        namer = None
        if (directory / NAMER_FILE).is_file():
            load_namer(directory / NAMER_FILE)
            namer = (directory / NAMER_FILE).read_bytes()
        read_ranges(directory)
        try:
            return cls(namer, load_fingerprints(directory / SEEN_FILE) or [], directory)
        except KindofError as error:
            raise KindofError(describe_damaged_file(directory / SEEN_FILE)) from error


def write_model(
    output_directory: Path,
    model: "Model",
    spec: ModelSpec,
    memory: FeatureMemory | None,
    training: Sequence[Fingerprint],
    validation: Sequence[Fingerprint],
    inherited: InheritedArtifacts,
    complete_files: Callable[[Path], None],
) -> None:
    """Write `model` and its files to `output_directory` on the main process, then delete the checkpoint.

    `complete_files` is called with the staging directory, before its files are published.
    """

    def write_files() -> None:
        with stage_output_directory(output_directory, SPEC_FILE, model_spec.OPTIONAL_FILES) as directory:
            if spec.backbone.weights_path:
                shutil.copyfile(spec.backbone.weights_path, directory / model_spec.BACKBONE_FILE)
            if inherited.namer and spec.recipe.has_frozen_features:
                (directory / NAMER_FILE).write_bytes(inherited.namer)
            model.save(directory, half_precision=spec.recipe.has_frozen_features)
            if memory:
                memory.save(directory)
            save_fingerprints(training, validation, directory / SEEN_FILE, inherited.training_image_hashes)
            spec.save(directory)
            complete_files(directory)
        (output_directory / model_spec.CHECKPOINT_FILE).unlink()

    distributed.run_on_main_process(write_files)
