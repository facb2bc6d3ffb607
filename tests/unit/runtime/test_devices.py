"""Device selection, with a mocked GPU."""

import pytest
import torch

from kindof import KindofError
from kindof.runtime import devices


@pytest.fixture(autouse=True)
def mock_gpu(monkeypatch):
    monkeypatch.setattr(devices, "_may_have_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def test_usable_gpu_is_the_default(monkeypatch):
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    assert devices.select_device() == "cuda"


def test_gpu_without_kernels_is_not_selected(monkeypatch, caplog):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging, set a variable")

    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    assert devices.select_device() == "cpu"
    assert "no kernel image is available" in caplog.text
    with pytest.raises(KindofError, match=r"'cuda:0' \(CUDA error: no kernel image is available\); install"):
        devices.select_device("cuda:0")
