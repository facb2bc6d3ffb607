"""Open-world object detection: detect the known classes, and label other objects with a taxonomy group."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kindof.auditing import audit as audit
    from kindof.benchmarking import benchmark as benchmark
    from kindof.config.recipe import Recipe as Recipe
    from kindof.discovery import discover as discover
    from kindof.errors import KindofError as KindofError
    from kindof.evaluation import evaluate as evaluate
    from kindof.exporting import export as export
    from kindof.inference.class_embeddings import embed_classes as embed_classes
    from kindof.inference.detector import Detector as Detector
    from kindof.prediction import predict as predict
    from kindof.pretraining import pretrain as pretrain
    from kindof.results import Detection as Detection, Detections as Detections
    from kindof.results.plots import plot_profiles as plot_profiles
    from kindof.server import serve as serve
    from kindof.system.cache import clear_cache as clear_cache, list_cache as list_cache
    from kindof.taxonomy import Taxonomy as Taxonomy, build_taxonomy as build_taxonomy
    from kindof.training import learn as learn, train as train
    from kindof.video import track as track

# Each module is imported on first use, so that prediction with a compiled model does not import PyTorch.
_EXPORTS = {
    "auditing": ["audit"],
    "benchmarking": ["benchmark"],
    "config.recipe": ["Recipe"],
    "discovery": ["discover"],
    "errors": ["KindofError"],
    "evaluation": ["evaluate"],
    "exporting": ["export"],
    "inference.class_embeddings": ["embed_classes"],
    "inference.detector": ["Detector"],
    "prediction": ["predict"],
    "pretraining": ["pretrain"],
    "results": ["Detection", "Detections"],
    "results.plots": ["plot_profiles"],
    "server": ["serve"],
    "system.cache": ["clear_cache", "list_cache"],
    "taxonomy": ["Taxonomy", "build_taxonomy"],
    "training": ["learn", "train"],
    "video": ["track"],
}
_TRAINING_MODULES = "benchmarking", "exporting", "pretraining", "training"


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    for module_name, names in _EXPORTS.items():
        if name in names:
            from kindof.system.extras import require_train_extra

            with require_train_extra(f"`{name}`"):
                return getattr(import_module(f"kindof.{module_name}"), name)
    raise AttributeError(f"module 'kindof' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Return the public names that this installation can import."""
    from kindof.system.extras import is_train_extra_installed

    missing = () if is_train_extra_installed() else _TRAINING_MODULES
    return sorted(name for module, names in _EXPORTS.items() if module not in missing for name in names)
