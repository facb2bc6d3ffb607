"""Device selection."""

import ctypes
import platform
import re
import sys
import warnings
from pathlib import Path

from kindof.errors import KindofError
from kindof.system import distributed
from kindof.system.extras import is_train_extra_installed, require_train_extra
from kindof.system.progress import log

_CUDA_CONCURRENCY = 4  # other images are decoded and resized while the GPU processes one


def select_device(device: str | None = None) -> str:
    """Return `device`, or by default the fastest usable one. Raise `KindofError` if it is unusable.

    PyTorch is imported only if the `train` extra is installed and a GPU may exist. Under `torchrun`, `cuda`
    is the GPU of the local rank.
    """
    if device is not None and not re.fullmatch(r"cpu|mps|cuda(:\d+)?", device):
        raise KindofError(f"no device '{device}'; choose cpu, cuda, cuda:N or mps")
    if device == "cpu" or (device is None and not (_may_have_gpu() and is_train_extra_installed())):
        return "cpu"
    with require_train_extra(f"--device {device}"):
        import torch

    availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [name for name, is_available in availability.items() if is_available]
    available += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    selected = device or available[0]
    if selected == "cuda" and selected in available and distributed.get_world_size() > 1:
        selected = f"cuda:{distributed.get_local_rank()}"
    if selected not in available:
        raise KindofError(f"this machine has no device '{selected}'; choose from: {', '.join(available)}")
    if selected.startswith("cuda") and (reason := _find_kernel_error(selected)):
        message = f"PyTorch cannot run on '{selected}' ({reason}); install a build that supports this GPU"
        if device:
            raise KindofError(f"{message}, or use --device cpu")
        log.warning("%s. The CPU is used instead.", message)
        return "cpu"
    return selected


def get_cuda_concurrency(threads: int | None = None) -> int:
    """Return the number of concurrent calls that saturate a GPU, at most `threads`."""
    return min(threads or _CUDA_CONCURRENCY, _CUDA_CONCURRENCY)


def _find_kernel_error(device: str) -> str | None:
    """Run one kernel on `device`, and return its error, if any. `is_available` checks only the driver."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch also warns, in many lines
            torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def _may_have_gpu() -> bool:
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # ROCm, which PyTorch also calls cuda
    return True
