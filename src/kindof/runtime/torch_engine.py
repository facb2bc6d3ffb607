"""Eager PyTorch execution, which supports every model and device."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kindof.portable.outputs import GraphOutputs
from kindof.runtime.devices import get_cuda_concurrency


def map_tensors(outputs: Tensor | GraphOutputs[Tensor], function: Callable[[Tensor], Any]) -> Any:
    """Apply `function` to a backbone's feature tensor, or to each of a model's `outputs`."""
    return function(outputs) if isinstance(outputs, Tensor) else outputs.map_arrays(function)


class TorchEngine:
    """Runs `modules` in sequence on NumPy arrays. `threads` sets the thread count of the whole process."""

    def __init__(self, modules: Sequence[nn.Module], device: str, threads: int | None = None) -> None:
        if threads is not None:
            torch.set_num_threads(threads)
        self.concurrency = get_cuda_concurrency(threads) if device.startswith("cuda") else 1
        self._device = device
        self._module = nn.Sequential(*modules).to(device).eval()
        self._lock = threading.Lock() if device == "mps" else nullcontext()  # MPS is not thread-safe

    def __call__(self, pixels: NDArray[np.uint8]) -> Any:
        with self._lock, torch.inference_mode():
            outputs = self._module(torch.from_numpy(pixels).to(self._device))
            return map_tensors(outputs, lambda tensor: tensor.cpu().numpy())
