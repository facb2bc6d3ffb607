import os
import sys

import numpy as np
import torch

from kindof.runtime.openvino_engine import CompiledGraph, convert_module


def test_local_workers_divide_cores_and_share_one_compiled_graph(monkeypatch):
    def get_thread_properties(build_graph):
        model = CompiledGraph("model", "cores", build_graph, 1, use_fp32=True).model
        return model.get_property("INFERENCE_NUM_THREADS"), model.get_property("ENABLE_CPU_PINNING")

    single_process = get_thread_properties(
        lambda: convert_module(torch.nn.ReLU(), np.zeros((1, 4), np.float32))
    )
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(2 * core_count))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(core_count + 1))
    assert get_thread_properties(None) == (1, False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert get_thread_properties(None) == single_process
