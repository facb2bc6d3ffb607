"""Tensor rows in a temporary file, so that memory use does not grow with the number of training images."""

import io
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kindof.system.cache import get_cache_directory


class DiskTensorStore:
    """An append-only table in an anonymous file, which falls back to memory if the disk is full.

    The file is read and not memory-mapped, because mapped pages count towards the process's resident size.
    """

    def __init__(self) -> None:
        self._file: Any = io.BytesIO()
        directory = get_cache_directory()  # the system's temporary directory may be a RAM disk
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, dir=directory)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._row_count = 0
        self._column_types: list[tuple[torch.dtype, torch.Size]] = []
        self._column_bytes: list[int] = []

    def __len__(self) -> int:
        return self._row_count

    def append(self, columns: Sequence[Tensor]) -> None:
        """Append n rows. Each of `columns` is [n, ...], with the same dtype and row shape in every call."""
        flat_columns = [column.cpu().contiguous().flatten() for column in columns]
        parts = [column.view(torch.uint8).view(len(columns[0]), -1) for column in flat_columns]
        self._column_types = [(column.dtype, column.shape[1:]) for column in columns]
        self._column_bytes = [part.shape[1] for part in parts]
        content = torch.cat(parts, dim=1).numpy()
        offset = self._row_count * sum(self._column_bytes)
        written_bytes = 0
        with suppress(OSError):
            self._file.seek(offset)
            written_bytes = self._file.write(content)
        if written_bytes < content.size:
            with self._file as disk_file:
                disk_file.seek(0)
                self._file = io.BytesIO(disk_file.read())
            self._file.seek(offset)
            self._file.write(content)
        self._row_count += len(content)

    def read(self, starts: Sequence[int], row_count: int = 1) -> list[Tensor]:
        """Return the columns of `row_count` consecutive rows from each index in `starts`."""
        row_bytes = sum(self._column_bytes)
        content = torch.empty(len(starts), row_count * row_bytes, dtype=torch.uint8)
        for start, buffer in zip(starts, content.numpy(), strict=True):
            self._file.seek(start * row_bytes)
            self._file.readinto(buffer)
        parts = content.view(-1, row_bytes).split(self._column_bytes, dim=1)
        return [
            part.clone(memory_format=torch.contiguous_format).flatten().view(dtype).view(-1, *shape)
            for part, (dtype, shape) in zip(parts, self._column_types, strict=True)
        ]
