import threading

import pytest
import torch
from threadpoolctl import threadpool_info

import kindof
from kindof import KindofError
from kindof.runtime import openvino_cpu
from kindof.system.concurrency import map_threaded
from kindof.system.threads import apply_threads_argument, get_thread_limit, limit_threads


@apply_threads_argument
def collect_thread_counts(*, threads=None):
    worker_ids = set(map_threaded(lambda _: threading.get_ident(), range(8), 4))
    return {
        "torch": torch.get_num_threads(),
        "blas": max(pool["num_threads"] for pool in threadpool_info()),
        "openvino": openvino_cpu.get_thread_settings(None).get("INFERENCE_NUM_THREADS"),
        "workers": len(worker_ids | {threading.get_ident()}),
    }


def test_limit_applies_to_every_pool_and_to_nested_calls_and_is_restored():
    original_count = torch.get_num_threads()
    expected = {"torch": 1, "blas": 1, "openvino": 1, "workers": 1}
    try:
        torch.set_num_threads(3)
        assert collect_thread_counts(threads=1) == expected
        with limit_threads(1):
            assert collect_thread_counts() == expected
        assert (get_thread_limit(), torch.get_num_threads()) == (None, 3)
    finally:
        torch.set_num_threads(original_count)


@pytest.mark.parametrize("name", ["train", "learn", "pretrain", "export", "benchmark"])
def test_thread_count_below_one_is_rejected_before_any_work(name):
    with pytest.raises(KindofError, match="--threads must be 1 or more, not 0"):
        getattr(kindof, name)(threads=0)
