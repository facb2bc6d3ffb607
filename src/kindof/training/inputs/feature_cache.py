"""The input source for a frozen backbone: 8-bit features, cached on disk within a size budget.

The color channels of packed features are a copy of the image, so they are never part of a cache entry.
"""

import math
import shutil
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kindof.config import BackboneSpec
from kindof.config.inputs import InputsConfig
from kindof.networks.backbones.features import COLOR_CHANNELS, pool_colors
from kindof.networks.build import compute_feature_shape
from kindof.runtime import build_backbone_engine, compute_feature_source_digest, get_cuda_concurrency
from kindof.system import cache, distributed
from kindof.system.concurrency import map_threaded
from kindof.system.progress import log, track_progress
from kindof.training.inputs.source import InputSource
from kindof.training.inputs.tensor_store import DiskTensorStore
from kindof.training.inputs.views import View

_FORMAT_VERSION = 2
_ENTRY_SUFFIX = ".features"
_FORMAT_1_SUFFIX = ".kindof"  # these entries contain the color channels
_GIGABYTE = 10**9
_CHECKSUM_BYTES = 4
_HEADER_BYTES_PER_CHANNEL = 8
_MAX_FREE_DISK_FRACTION = 0.8


class FeatureCache(InputSource):
    """A disk cache of features. An entry has float32 channel minima and steps, then a byte per value.

    Views that exceed `budget_gb` are recomputed and quantized identically, so it never affects the model.
    Color channels are computed from the images once in a run, and held in an unnamed temporary file.
    """

    def __init__(
        self,
        backbone: BackboneSpec,
        size: int,
        device: str,
        budget_gb: float,
        config: InputsConfig | None = None,
    ) -> None:
        super().__init__(size, device, config)
        source_digest = compute_feature_source_digest(backbone, device)
        self.cache_identity = _FORMAT_VERSION, backbone.revision, size, self.device.type, source_digest
        self._engine = build_backbone_engine(backbone, size, device)
        self._shape = compute_feature_shape(backbone, size)
        self._color_channels = 0 if backbone.vit else COLOR_CHANNELS
        self._entry_channels = self._shape[1] - self._color_channels
        self._grid_size = size // backbone.patch
        self._budget_bytes = budget_gb * _GIGABYTE
        self._thread_count = get_cuda_concurrency() if self.device.type == "cuda" else 1
        self._cached_keys: set[str] = set()
        self._colors = DiskTensorStore()
        self._color_rows: dict[str, int] = {}  # by view key
        self._color_lock = threading.Lock()

    def prepare(self, views: Sequence[View]) -> None:
        """Cache as many of `views` as the budget allows, evicting the least recently used other entries."""
        requested = {view.key: view for view in views}
        entry_bytes = (_HEADER_BYTES_PER_CHANNEL + self._shape[0]) * self._shape[1] + _CHECKSUM_BYTES
        directory = cache.get_cache_directory("features")
        entries = cache.list_cache_entries(directory)
        obsolete = {path: entries.pop(path) for path in list(entries) if path.suffix == _FORMAT_1_SUFFIX}
        cache.evict_entries(obsolete, math.inf)
        used_bytes = sum(status.st_size for status in entries.values())
        ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        available_bytes = used_bytes + _MAX_FREE_DISK_FRACTION * shutil.disk_usage(ancestor).free
        max_bytes = min(self._budget_bytes, available_bytes)
        present = [key for key in requested if self._get_path(key) in entries]
        missing = [key for key in requested if self._get_path(key) not in entries]
        missing = missing[: max(0, int(max_bytes // entry_bytes) - len(present))]
        self._cached_keys = {*present, *missing}
        uncached_count = len(requested) - len(self._cached_keys)
        total_gb = len(requested) * entry_bytes / _GIGABYTE
        message = "Features of %d views take %.1f GB: %d are cached, %d will be, and %d are recomputed."
        log.info(message, len(requested), total_gb, len(present), len(missing), uncached_count)
        for path in map(self._get_path, present):
            cache.touch_entry(path)
            del entries[path]
        if missing:
            cache.evict_entries(entries, used_bytes + len(missing) * entry_bytes - max_bytes)

        # `missing` may differ between machines, so the shards are taken from `requested`.
        shard = set(list(requested)[distributed.get_shard_slice()])
        shard_views = [requested[key] for key in missing if key in shard]
        distributed.gather_results(lambda: self._write_entries(shard_views))

    def load(self, views: Sequence[View], dtype: torch.dtype) -> Tensor:
        """Return the dequantized features [B, 1 + T, C] of `views`, in `dtype`."""
        return self._load_features(views, dtype, with_colors=self._color_channels > 0)

    def load_without_colors(self, views: Sequence[View], dtype: torch.dtype) -> Tensor:
        return self._load_features(views, dtype, with_colors=False)

    def encode_pixels(self, pixels: NDArray[np.uint8]) -> Tensor:
        return torch.from_numpy(self._engine(pixels[None])).to(self.device)

    def _load_features(self, views: Sequence[View], dtype: torch.dtype, with_colors: bool) -> Tensor:
        def read_view(view: View) -> tuple[Tensor, Tensor | None]:
            entry, pixels = self._get_entry(view)
            return entry, self._get_colors(view, pixels) if with_colors else None

        features = torch.empty(len(views), *self._shape, dtype=dtype, device=self.device)
        quantized_views = map_threaded(read_view, views, self._thread_count)
        for row, (entry, colors) in zip(features, quantized_views, strict=True):
            _dequantize_features(entry, row[:, : self._entry_channels])
            if colors is None:
                row[:, self._entry_channels :] = 0
            else:
                _dequantize_features(colors, row[:, self._entry_channels :])
        return features

    def _write_entries(self, views: Sequence[View]) -> None:
        def write_entry(view: View) -> None:
            _, pixels = self._get_entry(view)
            if pixels is not None and self._color_channels and view.key in self._cached_keys:
                self._get_colors(view, pixels)  # avoids decoding the images again

        thread_count = max(2, self._thread_count)  # decoding and writing overlap with the backbone
        for _ in track_progress(map_threaded(write_entry, views, thread_count), "Features", len(views)):
            pass

    def _get_entry(self, view: View) -> tuple[Tensor, NDArray[np.uint8] | None]:
        """Return the bytes of the entry of `view`, and its pixels if they had to be rendered."""
        key = view.key
        if key in self._cached_keys and (stored := cache.read_cache_entry(self._get_path(key))) is not None:
            return torch.frombuffer(stored, dtype=torch.uint8), None
        pixels = view.render(self.size)
        entry = _quantize_features(self._engine(pixels[None])[0, :, : self._entry_channels])
        if key in self._cached_keys and not cache.write_cache_entry(self._get_path(key), entry):
            self._cached_keys.discard(key)
        return torch.frombuffer(bytearray(entry), dtype=torch.uint8), pixels

    def _get_colors(self, view: View, pixels: NDArray[np.uint8] | None) -> Tensor:
        """Return the quantized color channels of `view`, which is rendered if `pixels` is None."""
        key = view.key
        with self._color_lock:
            if key in self._color_rows:
                return self._colors.read([self._color_rows[key]])[0][0]
        image = torch.from_numpy(view.render(self.size) if pixels is None else pixels)
        channels = pool_colors(image[None], self._grid_size)[0].float().numpy()
        channels = np.pad(channels, ((1, 0), (0, 0)))  # the class token's row
        colors = torch.frombuffer(bytearray(_quantize_features(channels)), dtype=torch.uint8)
        with self._color_lock:
            if key in self._cached_keys:
                self._colors.append([colors[None]])
                self._color_rows[key] = len(self._colors) - 1
        return colors

    def _get_path(self, view_key: str) -> Path:
        return cache.get_cache_path("features", view_key, self.cache_identity).with_suffix(_ENTRY_SUFFIX)


def _dequantize_features(entry: Tensor, output: Tensor) -> None:
    """Write the features that the bytes `entry` encode to `output` [rows, channels]."""
    entry = entry.to(output.device)
    header_bytes = _HEADER_BYTES_PER_CHANNEL * output.shape[1]
    minimum, step = entry[:header_bytes].view(torch.float32).view(2, -1)
    output.copy_(entry[header_bytes:].view(output.shape)).sub_(128)  # bf16 is most precise near 0
    torch.addcmul((minimum + 128 * step).to(output.dtype), output, step.to(output.dtype), out=output)


def _quantize_features(features: NDArray[np.float32]) -> bytes:
    minimum = features.min(axis=0)
    step = (features.max(axis=0) - minimum) / 255 + 1e-8
    return minimum.tobytes() + step.tobytes() + ((features - minimum) / step + 0.5).astype(np.uint8).tobytes()
