"""Conversion of images with more than 8 bits per sample to 8 bits."""

import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

_FULL_SCALES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)  # 1 is for floating point
_OUTLIER_FRACTION = 1e-4  # at each end of the range, for a sensor's dead and hot pixels
_MIN_RANGE_FRACTION = 1 / 3  # of the full scale; a narrower range is stretched
_WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation
_COLOR_RAW_MODE = re.compile(r"([RGBAX]+;16)([BLN])")
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def scale_to_8_bits(samples: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale `samples`, [H, W] or [H, W, C], by the range in use. A fourth channel is 16-bit alpha.

    The range is that of the smallest usual bit depth that holds the values. Values that cover little of it,
    as a thermal camera's do, are stretched from their minimum to their maximum.
    """
    if samples.shape[2:] == (4,):
        return np.dstack([scale_to_8_bits(samples[..., :3]), (samples[..., 3] >> 8).astype(np.uint8)])
    low, high = _find_value_range(samples)
    scaled = samples.astype(np.float32)
    scaled.clip(low, high, out=scaled)
    scaled -= low
    scaled *= 255 / (high - low)
    return np.nan_to_num(scaled, copy=False).round(out=scaled).astype(np.uint8)


def convert_deep_grayscale(image: Image.Image) -> Image.Image:
    """Convert `image`, of mode `I`, `I;16` or `F`, to mode `L`. Pillow's own conversion clips at 255."""
    pixels = scale_to_8_bits(np.asarray(image))
    # Pillow inverts WhiteIsZero only at 8 bits or fewer.
    interpretation = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation)
    return Image.fromarray(255 - pixels if interpretation == _WHITE_IS_ZERO else pixels)


def decode_low_bytes(image: Image.Image) -> NDArray[np.uint8] | None:
    """Return the low byte of each sample if `image` is an unloaded 16-bit color file, and otherwise None.

    Pillow decodes only the high bytes, so the file is decoded again with the opposite byte order.

    Raises:
        ValueError: `image` is a TIFF with uncompressed 16-bit planes, which Pillow 11 would decode as 8-bit.
    """
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "TIFF") or not image.fp:
        return None
    tiles = []
    for tile in image.tile:
        raw_mode, *options = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if raw_mode == "R" and 16 in getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ()):
            raise ValueError("16-bit color in separate planes is not supported; save it interleaved")
        match = _COLOR_RAW_MODE.fullmatch(str(raw_mode))
        if not match:
            return None
        tiles.append(tile._replace(args=(match[1] + _OPPOSITE_BYTE_ORDER[match[2]], *options)))
    if not tiles or image.tell():
        return None
    duplicate = Image.open(image.fp, formats=[image.format])
    duplicate.tile = tiles
    return np.asarray(duplicate)


def _find_value_range(samples: NDArray[Any]) -> tuple[float, float]:
    """Return the values that map to 0 and to 255. The second is greater."""
    is_float = samples.dtype.kind == "f"
    values = samples[np.isfinite(samples)] if is_float else samples.flatten()
    if not values.size:
        return 0, 1
    if not is_float and not (values % 257).any() and values.min() >= 0 and values.max() < 2**16:
        return 0, _FULL_SCALES[-1]  # converted from 8 bits
    outlier_count = int(values.size * _OUTLIER_FRACTION)
    values.partition([outlier_count, -1 - outlier_count])
    low = float(values[outlier_count])
    high = float(values[-1 - outlier_count])
    if low == high:
        low = float(values.min())
        high = float(values.max())
    full_scale = next((scale for scale in _FULL_SCALES if high <= scale), None)
    if low == high:
        return 0, full_scale or high
    if full_scale and low >= 0 and high - low >= _MIN_RANGE_FRACTION * full_scale:
        return 0, full_scale
    return low, high
