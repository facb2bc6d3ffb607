"""Execution engines: OpenVINO on a CPU, CUDA graphs on a GPU, and eager PyTorch otherwise."""

from kindof.runtime.devices import get_cuda_concurrency, select_device
from kindof.runtime.engine import Precision, build_backbone_engine, compute_feature_source_digest

__all__ = [
    "Precision",
    "build_backbone_engine",
    "compute_feature_source_digest",
    "get_cuda_concurrency",
    "select_device",
]
