"""Reading a model's weight files without PyTorch."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from kindof.config.model_spec import describe_damaged_file
from kindof.errors import translate_read_errors
from kindof.portable.box_ops import Floats
from kindof.system.filesystem import compute_file_digest

SCALE_SUFFIX = ".scale"
"""Names the scales [n, 1] of an int8 tensor, which has n groups of consecutive values."""


def read_weights(path: Path, expected_digest: str | None = None) -> dict[str, Floats]:
    """Return the tensors of the safetensors file `path` in float32, with int8 tensors dequantized.

    Raises:
        KindofError: The file is missing or damaged, or its digest is not `expected_digest`.
    """
    with translate_read_errors(describe_damaged_file(path), SafetensorError, KeyError, TypeError):
        if expected_digest is not None and compute_file_digest(path) != expected_digest:
            raise ValueError("its digest differs from the one in model.json")
        tensors = load_file(path)
        weights = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            if tensor.dtype == np.int8:
                scale = weights.pop(name + SCALE_SUFFIX)
                weights[name].reshape(len(scale), -1)[:] *= scale
    return weights
