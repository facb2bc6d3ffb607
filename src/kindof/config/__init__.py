"""Every setting that is stored with a model. Importing this package does not import PyTorch."""

from kindof.config.model_spec import BackboneSpec, DataSummary, ModelSpec, Origin, Preprocessing, Thresholds
from kindof.config.recipe import Recipe

__all__ = ["BackboneSpec", "DataSummary", "ModelSpec", "Origin", "Preprocessing", "Recipe", "Thresholds"]
