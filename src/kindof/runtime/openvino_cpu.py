"""The OpenVINO import, and the capabilities of this CPU."""

import platform
import sys
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from kindof.system import distributed
from kindof.system.threads import get_thread_limit


def _import_openvino() -> Any:
    """Import OpenVINO with its telemetry package hidden, so that it sends nothing and writes no file."""
    previous_module = sys.modules.get("openvino_telemetry")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules["openvino_telemetry"]
        if previous_module is not None:
            sys.modules["openvino_telemetry"] = previous_module


openvino = _import_openvino()


@cache
def get_core() -> Any:
    """Return the process's `openvino.Core`."""
    return openvino.Core()


def describe_platform() -> object:
    """Return the OpenVINO version and the CPU properties that a compiled graph depends on."""
    properties = "FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES"
    return openvino.get_version(), [get_core().get_property("CPU", name) for name in properties]


def has_bf16() -> bool:
    """Return whether the CPU multiplies bfloat16 natively."""
    return "BF16" in get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def is_x86() -> bool:
    """Return whether the CPU is an x86-64. On Arm, OpenVINO's int8 has not been verified."""
    return platform.machine().lower() in ("x86_64", "amd64")


@cache
def has_int8() -> bool:
    """Return whether the CPU multiplies any int8 values without saturation, as a stock backbone needs.

    OpenVINO reports int8 support on every CPU. An x86 without VNNI sums pairs of products in 16 bits, which
    saturates, so this runs a matrix product of maximum values. On Arm, int8 is emulated and no faster.
    """
    if not is_x86():
        return False
    ops = import_module("openvino.opset13")
    size = 64
    low, high = np.float32(0), np.float32(255)
    inputs = ops.parameter([size, size], np.float32)
    weights = ops.convert(np.full((size, size), 127, np.int8), "f32") * np.full((size, 1), 0.5, np.float32)
    product = ops.matmul(ops.fake_quantize(inputs, low, high, low, high, 256), weights, False, True)
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    model = get_core().compile_model(openvino.Model(product, [inputs]), "CPU", settings)
    return bool(np.allclose(model(np.full((size, size), high))[0], size * high * 127 * 0.5))


def get_core_count(threads: int | None) -> int:
    """Return the number of cores that this process may use: its part of the machine, at most `threads`."""
    _, machine_cores = get_core().get_property("CPU", "RANGE_FOR_STREAMS")
    process_cores = max(1, machine_cores // distributed.get_local_world_size())
    return min(process_cores, threads or get_thread_limit() or process_cores)


def get_thread_settings(threads: int | None) -> dict[str, object]:
    """Return the OpenVINO settings that limit this process to its cores, and to at most `threads`."""
    if threads is None and get_thread_limit() is None and distributed.get_local_world_size() == 1:
        return {}
    return {"INFERENCE_NUM_THREADS": get_core_count(threads), "ENABLE_CPU_PINNING": False}
