"""Converts a layer to uint8 inputs and int8 weights, which every x86 CPU with AVX2 multiplies exactly.

Shapes: a layer has C input channels, O output channels and K kernel positions. As in SmoothQuant (Xiao et
al., 2023), each input channel has its own step, whose inverse is folded into the weights.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kindof.portable.box_ops import Floats

INPUT_LEVELS = 255
_WEIGHT_LEVELS = 127
_HEADROOM = 0.25  # widens a measured range, as a fraction of each limit's distance from the mean


class QuantizedLayer(NamedTuple):
    """Computes `weight_step * (weight @ levels) + bias`, where `levels = (input - floor) / input_step`."""

    floor: Floats  # [C]
    input_step: Floats  # [C]
    weight: NDArray[np.int8]  # [O, C, K]
    weight_step: Floats  # [O]
    bias: Floats  # [O]


def estimate_range(statistics: Floats, is_rectified: bool) -> Floats:
    """Return the limits and the mean [3, C] of an input, from N images' minima, maxima and means [N, 3, C].

    The output of a ReLU or a GELU `is_rectified`. It is sparse, and a channel that these images barely
    activate may be as active as any other in another domain, so no upper limit is below the median one.
    """
    minima, maxima, means = statistics.transpose(1, 0, 2)
    measured = np.stack([minima.min(axis=0), maxima.max(axis=0), means.mean(axis=0)])
    limits = measured + _HEADROOM * (measured - measured[2])
    if is_rectified:
        limits[1] = limits[1].clip(min=np.median(limits[1]))
    return limits


def quantize_layer(weight: Floats, bias: Floats, input_range: Floats, smoothing: float) -> QuantizedLayer:
    """Quantize `weight` [O, C, K] for inputs whose limits and mean are `input_range` [3, C].

    `smoothing` is SmoothQuant's alpha. The bias is corrected, so that the mean input has no rounding error.
    """
    minimum, maximum, mean = input_range
    span = (maximum - minimum).clip(min=1e-4)
    weight_rms = np.sqrt(np.square(weight).mean(axis=(0, 2))).clip(min=1e-6)
    input_step = span**smoothing / weight_rms ** (1 - smoothing)
    input_step *= (span / input_step).max() / INPUT_LEVELS
    floor = minimum - (INPUT_LEVELS * input_step - span) * (mean - minimum) / span  # extends the longer tail
    scaled = weight * input_step[:, None]
    weight_step = compute_weight_step(scaled)
    levels = np.rint(scaled / weight_step[:, None, None])
    mean_output = bias + weight.sum(axis=2) @ mean
    bias = mean_output - weight_step * (levels.sum(axis=2) @ ((mean - floor) / input_step))
    return QuantizedLayer(floor, input_step, levels.astype(np.int8), weight_step, bias)


def compute_weight_step(weight: Floats) -> Floats:
    """Return [O], the smallest step for `weight` [O, C, K] at which AVX2's sums cannot saturate. C is even.

    Without VNNI, `vpmaddubsw` adds the products of channels 2i and 2i + 1 in 16 bits. With inputs of up to
    255, that is exact if each such pair of weights sums to at most 128. This costs about half a bit.
    """
    pair_sums = weight[:, 0::2] + weight[:, 1::2]
    largest = np.maximum(np.abs(weight).max(axis=(1, 2)), np.abs(pair_sums).max(axis=(1, 2)))
    return largest.clip(min=1e-12) / _WEIGHT_LEVELS
