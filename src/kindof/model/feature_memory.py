"""Exemplar embeddings, which let a model learn new classes without its training images."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from kindof.config.model_spec import MEMORY_FILE, describe_damaged_file
from kindof.errors import translate_read_errors
from kindof.portable.box_ops import Floats
from kindof.system.filesystem import write_atomically

NO_CLASS = -1  # class index of background or an unlabelled object
DISMISSED = -2  # class index of an object that should not be reported

_LEVEL_COUNT = 16
_OPTIMAL_STEP = 0.335  # in standard deviations: minimizes the error of 16 uniform levels on a Gaussian


class FeatureMemory(NamedTuple):
    """N stored queries. Their columns are in the order of the network's `QueryLayout`."""

    embeddings: Floats  # [N, D]
    scores: Floats  # [N, P]
    classes: NDArray[np.int64]  # [N]: an index into the model's classes, `NO_CLASS` or `DISMISSED`
    # Each channel's floor and step, once saved. Reusing them makes saving old rows again lossless.
    quantization: tuple[Floats, Floats] | None = None

    def select_rows(self, index: NDArray[Any]) -> Self:
        """Return the rows that `index`, a mask or an array of indices, selects."""
        return type(self)(self.embeddings[index], self.scores[index], self.classes[index], self.quantization)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the memory of the model in `directory`. Raises `KindofError` if it is missing or damaged."""
        path = directory / MEMORY_FILE
        with translate_read_errors(describe_damaged_file(path), SafetensorError, KeyError):
            tensors = load_file(path)
            levels = np.hstack(np.divmod(tensors["levels"], _LEVEL_COUNT))
            floor = tensors["floor"]
            step = tensors["step"]
            return cls(floor + levels * step, tensors["priors"], tensors["classes"], (floor, step))

    def save(self, directory: Path) -> None:
        """Write the memory to `directory`, with embeddings quantized to four bits per channel."""
        step = _OPTIMAL_STEP * self.embeddings.std(axis=0) + 1e-6
        floor = self.embeddings.mean(axis=0) - step * (_LEVEL_COUNT - 1) / 2
        floor, step = self.quantization or (floor, step)
        levels = ((self.embeddings - floor) / step).round().clip(0, _LEVEL_COUNT - 1).astype(np.uint8)
        high_bits, low_bits = np.hsplit(levels, 2)
        tensors = {"levels": high_bits * _LEVEL_COUNT + low_bits, "floor": floor, "step": step}
        with write_atomically(directory / MEMORY_FILE) as temporary_path:
            temporary_path.write_bytes(save(tensors | {"priors": self.scores, "classes": self.classes}))
