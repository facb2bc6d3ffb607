"""Training inputs: data splits, views, and the sources that load them as cached features or as images."""

# ruff: noqa: F401
from kindof.training.inputs.feature_cache import FeatureCache
from kindof.training.inputs.loader import ImageLoader
from kindof.training.inputs.query_bank import QueryBank, sample_queries
from kindof.training.inputs.source import Batch, InputSource, SampleIndex, build_mining_images
from kindof.training.inputs.splits import Example, TrainingData, exclude_examples, read_training_data
from kindof.training.inputs.tensor_store import DiskTensorStore
from kindof.training.inputs.views import Tile, View, build_image_targets, plan_views
