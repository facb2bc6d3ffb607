"""An int8 ViT block, written with fake quantization that OpenVINO compiles to integer kernels.

Each channel has its own range. As in SmoothQuant (Xiao et al., 2023), channels are
rescaled to similar ranges, and the inverse scale is folded into the weights.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The quantized activations. Each has a [3, channels] tensor of minimum, maximum and mean values.
QUANTIZATION_POINTS = ("attention", "queries", "keys", "attended", "mlp", "hidden")
_Affine = tuple[Tensor, Tensor]  # weight and bias
_Ranges = dict[str, Tensor]
_HIDDEN_HEADROOM = 0.5  # clipping a GELU's rare peaks costs more accuracy than coarser rounding


class BlockLayers(NamedTuple):
    """The parameters of a pre-norm transformer block with LayerScale."""

    norms: tuple[nn.Module, nn.Module]
    linears: tuple[_Affine, ...]  # query, key, value, output and the MLP's two
    scales: tuple[Tensor, Tensor]

    def list_tensors(self) -> list[Tensor]:
        """Return every parameter, in a fixed order."""
        norms = [parameter for norm in self.norms for parameter in norm.parameters()]
        return [*norms, *(tensor for layer in self.linears for tensor in layer), *self.scales]


def read_dinov2_block(block: nn.Module) -> BlockLayers:
    """Return the parameters of a `transformers` DINOv2 `block`, whose layer names vary by version."""
    norms = block.get_submodule("norm1"), block.get_submodule("norm2")
    linears = tuple((layer.weight, layer.bias) for layer in block.modules() if isinstance(layer, nn.Linear))
    scales = block.get_parameter("layer_scale1.lambda1"), block.get_parameter("layer_scale2.lambda1")
    return BlockLayers(norms, linears, scales)


@torch.no_grad()
def measure_ranges(blocks: Sequence[BlockLayers], head_count: int, inputs: Iterable[Tensor]) -> _Ranges:
    """Return the range of each of `QUANTIZATION_POINTS` in `blocks`, over the first block's `inputs`."""
    statistics: dict[str, list[Tensor]] = {}
    for x in inputs:
        for index, (norms, (query, key, value, output, up, down), scales) in enumerate(blocks):
            attention = norms[0](x)
            projections = [F.linear(attention, *layer) for layer in (query, key, value)]
            heads = [y.unflatten(2, (head_count, -1)).transpose(1, 2) for y in projections]
            attended = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            x = x + scales[0] * F.linear(attended, *output)
            mlp = norms[1](x)
            hidden = F.gelu(F.linear(mlp, *up))
            x = x + scales[1] * F.linear(hidden, *down)
            activations = attention, *projections[:2], attended, mlp, hidden
            for point, y in zip(QUANTIZATION_POINTS, activations, strict=True):
                row = torch.stack([y.amin(dim=(0, 1)), y.amax(dim=(0, 1)), y.mean(dim=(0, 1))])
                statistics.setdefault(f"{index}.{point}", []).append(row.float())
    ranges = {}
    for name, rows in statistics.items():
        minima, maxima, means = torch.stack(rows).unbind(dim=1)
        maximum = maxima.amax(dim=0)
        if name.endswith("hidden"):
            maximum += _HIDDEN_HEADROOM * maximum.abs()
        ranges[name] = torch.stack([minima.amin(dim=0), maximum, means.mean(dim=0)])
    return ranges


def quantize_blocks(
    blocks: Sequence[BlockLayers], head_count: int, ranges: _Ranges, smoothing: float
) -> nn.ModuleList:
    """Return `blocks` in int8, given the `ranges` that `measure_ranges` returned."""
    quantized = nn.ModuleList()
    for index, block in enumerate(blocks):
        block_ranges = {point: ranges[f"{index}.{point}"].float() for point in QUANTIZATION_POINTS}
        quantized.append(QuantizedBlock(block, head_count, block_ranges, smoothing))
    return quantized


class QuantizedBlock(nn.Module):
    """A transformer block in int8. Attention probabilities stay float, as most are far below one step."""

    def __init__(self, block: BlockLayers, head_count: int, ranges: _Ranges, smoothing: float) -> None:
        super().__init__()
        self.head_count = head_count
        query, key, value, output, up, down = block.linears
        self.norms = nn.ModuleList(block.norms)
        output = _scale_outputs(output, block.scales[0])
        down = _scale_outputs(down, block.scales[1])

        # Attention is invariant to shifting the keys, and to moving a channel's scale from keys to queries.
        key_mean = ranges["keys"][2]
        query_max_abs = ranges["queries"][:2].abs().amax(dim=0)
        key_max_abs = (ranges["keys"][:2] - key_mean).abs().amax(dim=0)
        balance = (key_max_abs / query_max_abs).sqrt()
        self.step = float((query_max_abs * balance).max()) / 127
        query = _scale_outputs(query, balance)
        key = _scale_outputs((key[0], key[1] - key_mean), 1 / balance)

        self.attention = _QuantizedLinearGroup([query, key, value], ranges["attention"], smoothing)
        self.attended = _QuantizedLinearGroup([output], ranges["attended"], smoothing)
        self.up = _QuantizedLinearGroup([up], ranges["mlp"], smoothing)
        self.down = _QuantizedLinearGroup([down], ranges["hidden"], smoothing)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (y.unflatten(2, (self.head_count, -1)) for y in self.attention(self.norms[0](x)))
        query = torch.fake_quantize_per_tensor_affine(query, self.step, 0, -128, 127)
        key = torch.fake_quantize_per_tensor_affine(key, self.step, 0, -128, 127)
        logits = query.transpose(1, 2) @ key.permute(0, 2, 3, 1) * int(query.shape[-1]) ** -0.5
        attended = (logits.softmax(dim=-1) @ value.transpose(1, 2)).transpose(1, 2).flatten(2)
        x = x + self.attended(attended)[0]
        return x + self.down(F.gelu(self.up(self.norms[1](x))[0]))[0]


class _QuantizedLinearGroup(nn.Module):
    """Linear layers whose shared input is quantized once."""

    def __init__(self, layers: Sequence[_Affine], ranges: Tensor, smoothing: float) -> None:
        super().__init__()
        minimum, maximum, mean = ranges
        span = (maximum - minimum).clamp(min=1e-4)
        weight_rms = torch.cat([weight for weight, _ in layers]).square().mean(dim=0).sqrt().clamp(min=1e-6)
        step = span**smoothing / weight_rms ** (1 - smoothing)
        step = step * (span / step).max() / 255
        floor = minimum - (255 * step - span) * (mean - minimum) / span  # unused range extends the long tail
        self.gain = 1 / step
        self.offset = -floor / step
        self.layers = nn.ModuleList(
            _QuantizedLinear(weight * step, bias + weight @ mean, (mean - floor) / step)
            for weight, bias in layers
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        levels = torch.fake_quantize_per_tensor_affine(x * self.gain + self.offset, 1.0, 0, 0, 255)
        return [layer(levels) for layer in self.layers]


class _QuantizedLinear(nn.Module):
    """A linear layer with int8 weights, and a bias that maps `mean_input` exactly to `mean_output`."""

    def __init__(self, weight: Tensor, mean_output: Tensor, mean_input: Tensor) -> None:
        super().__init__()
        self.step = weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 127
        self.weight = nn.Buffer((weight / self.step).round().to(torch.int8))
        self.bias = mean_output - (self.weight * self.step) @ mean_input

    def forward(self, levels: Tensor) -> Tensor:
        return F.linear(levels, self.weight.float() * self.step, self.bias)


def _scale_outputs(layer: _Affine, factor: Tensor) -> _Affine:
    weight, bias = layer
    return weight * factor[:, None], bias * factor
