"""A DINOv2 that `pretrain` has fine-tuned, with a convolutional stem for detail. A model holds its weights.

Shapes: B images of S x S pixels, and T = (S / patch) ** 2 tokens of width D.
"""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn

from kindof.config.model_spec import BackboneSpec
from kindof.config.weights import SCALE_SUFFIX, read_weights
from kindof.networks.backbones.features import LEVEL_COUNT, normalize_pixels
from kindof.networks.backbones.quantization import BlockLayers, read_dinov2_block

DETAIL_WIDTH = 48
"""Channels of the stem's output, which has 2 x 2 cells for each token."""

_STEM_WIDTH = 32
_GROUP_SIZE = 32  # stored int8 weights that share a scale


class VitBlock(nn.Module):
    """A pre-norm transformer block with LayerScale."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.scale1 = nn.Parameter(torch.ones(width))
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        self.scale2 = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        heads = (y.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for y in qkv)
        attended = F.scaled_dot_product_attention(*heads)
        x = x + self.scale1 * self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.scale2 * self.fc2(F.gelu(self.fc1(self.norm2(x))))

    def get_layers(self) -> BlockLayers:
        """Return views of the block's parameters."""
        attention = zip(self.qkv.weight.chunk(3), self.qkv.bias.chunk(3), strict=True)
        others = ((layer.weight, layer.bias) for layer in (self.projection, self.fc1, self.fc2))
        return BlockLayers((self.norm1, self.norm2), (*attention, *others), (self.scale1, self.scale2))


class TunedVit(nn.Module):
    """Maps RGB pixels [B, S, S, 3] from 0 to 255 to features [B, T, LEVEL_COUNT * D + 4 * DETAIL_WIDTH]."""

    position: Tensor

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        assert spec.vit is not None
        self.spec = spec
        self.register_buffer("position", torch.zeros(1, spec.width, spec.vit.grid_size, spec.vit.grid_size))
        self.patch = nn.Conv2d(3, spec.width, spec.patch, stride=spec.patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, spec.width))
        self.blocks = nn.ModuleList(VitBlock(spec.width, spec.vit.head_count) for _ in range(spec.vit.depth))
        self.norm = nn.LayerNorm(spec.width, eps=1e-6)
        self.stem = nn.Sequential(
            nn.Conv2d(3, _STEM_WIDTH, spec.patch // 4, stride=spec.patch // 4),
            nn.ReLU(),
            nn.Conv2d(_STEM_WIDTH, _STEM_WIDTH, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(_STEM_WIDTH, DETAIL_WIDTH, 2, stride=2),
        )

    @classmethod
    def load(cls, spec: BackboneSpec) -> Self:
        """Load `spec.weights_path`, frozen. Raises `KindofError` unless its digest is `spec.revision`."""
        assert spec.weights_path is not None
        weights = read_weights(spec.weights_path, spec.revision)
        backbone = cls(spec)
        backbone.load_state_dict({name: torch.from_numpy(weights[name]) for name in backbone.state_dict()})
        return backbone.eval().requires_grad_(False)

    @torch.no_grad()
    def serialize_weights(self) -> bytes:
        """Return a safetensors file with the blocks' matrices in int8."""
        tensors = {}
        for name, tensor in self.state_dict().items():
            if name.startswith("blocks.") and tensor.ndim == 2:
                groups = tensor.view(-1, _GROUP_SIZE)
                scale = (groups.abs().amax(dim=1, keepdim=True) / 127).clamp(min=1e-7).half()
                tensors[name] = (groups / scale).round().clamp(-127, 127).to(torch.int8).view_as(tensor)
                tensors[name + SCALE_SUFFIX] = scale
            else:
                tensors[name] = tensor.half() if tensor.ndim == 4 else tensor
        return save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})

    @torch.no_grad()
    def copy_dinov2(self, dinov2: Any) -> None:
        """Copy the weights of the `transformers.Dinov2Model` `dinov2`, resampled to this patch and grid."""
        embeddings = dinov2.embeddings
        projection = embeddings.patch_embeddings.projection
        kernel = F.interpolate(projection.weight, self.spec.patch, mode="bicubic")
        kernel = kernel * (projection.kernel_size[0] / self.spec.patch) ** 2
        self.patch.load_state_dict({"weight": kernel, "bias": projection.bias})
        positions = embeddings.position_embeddings
        grid = positions[:, 1:].transpose(1, 2).unflatten(2, (math.isqrt(positions.shape[1]), -1))
        self.position.copy_(F.interpolate(grid, self.position.shape[-1], mode="bicubic"))
        self.class_token.copy_(embeddings.cls_token + positions[:, :1])
        self.norm.load_state_dict(dinov2.layernorm.state_dict())
        for block, source in zip(self.blocks, dinov2.encoder.layer, strict=True):
            assert isinstance(block, VitBlock)
            layers = block.get_layers()
            pairs = zip(layers.list_tensors(), read_dinov2_block(source).list_tensors(), strict=True)
            for tensor, source_tensor in pairs:
                tensor.copy_(source_tensor)

    def fix_input_size(self, size: int) -> None:
        """Interpolate the position embeddings once, for inputs of `size` pixels."""
        self.position = F.interpolate(self.position, size // self.spec.patch, mode="bicubic")

    def forward(self, pixels: Tensor) -> Tensor:
        x, detail = self.embed_pixels(pixels)
        states = []
        for block in self.blocks:
            x = block(x)
            states.append(x)
        depths = [math.ceil(len(states) * level / LEVEL_COUNT) for level in range(1, LEVEL_COUNT + 1)]
        return self.pack_features([states[depth - 1] for depth in depths], detail)

    def embed_pixels(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first block's input [B, 1 + T, D], and the stem's output [B, T, 4 * DETAIL_WIDTH]."""
        image = normalize_pixels(pixels)
        patches = self.patch(image)
        position = self.position
        if torch.jit.is_tracing() or position.shape[-1] != patches.shape[-1]:
            position = F.interpolate(position, patches.shape[-2:], mode="bicubic")
        tokens = (patches + position).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        detail = F.layer_norm(self.stem(image).permute(0, 2, 3, 1), (DETAIL_WIDTH,), eps=1e-3)
        return tokens, _merge_cells(detail).flatten(1, 2)

    def pack_features(self, levels: list[Tensor], detail: Tensor) -> Tensor:
        """Concatenate the normalized patch tokens of `levels`, each [B, 1 + T, D], and `detail`."""
        return torch.cat([*(self.norm(level[:, 1:]) for level in levels), detail], dim=-1)


def _merge_cells(x: Tensor) -> Tensor:
    """Rearrange [B, 2 G, 2 G, C] to [B, G, G, 4 C]."""
    return x.unflatten(1, (-1, 2)).unflatten(3, (-1, 2)).transpose(2, 3).flatten(3)


def split_cells(x: Tensor) -> Tensor:
    """Rearrange [B, G, G, 4 C] to [B, 2 G, 2 G, C]."""
    return x.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
