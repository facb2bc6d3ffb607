import io
import tempfile

import pytest
import torch

from kindof.training.inputs.tensor_store import DiskTensorStore


@pytest.mark.parametrize("free_bytes", [0, 50, 10**6])
def test_rows_round_trip_when_the_disk_fills(monkeypatch, free_bytes):
    class SizeLimitedFile(io.BytesIO):
        def write(self, content):
            if self.tell() >= free_bytes:
                raise OSError
            return super().write(content.tobytes()[: free_bytes - self.tell()])

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: SizeLimitedFile())
    columns = torch.rand(6) > 0.5, torch.randn(3, 2, 6).bfloat16().permute(2, 0, 1), torch.arange(6)[:, None]
    store = DiskTensorStore()
    for rows in zip(*(column.split(2) for column in columns), strict=True):
        store.append(rows)
    for starts, row_count, indices in [([5, 0, 5], 1, [5, 0, 5]), ([4, 1], 2, [4, 5, 1, 2]), ([3], 1, [3])]:
        expected = [column[indices] for column in columns]
        torch.testing.assert_close(store.read(starts, row_count), expected, rtol=0, atol=0)
