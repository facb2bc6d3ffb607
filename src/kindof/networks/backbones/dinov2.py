"""The DINOv2 backbone."""

from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from kindof.config import BackboneSpec
from kindof.errors import KindofError
from kindof.networks.backbones.features import LEVEL_COUNT, normalize_pixels, pack_features
from kindof.networks.backbones.pretrained import load_pretrained, resolve_pretrained
from kindof.networks.backbones.quantization import quantize_blocks, read_dinov2_block

_SUGGESTION = "facebook/dinov2-small"


def resolve_dinov2(name: str) -> BackboneSpec:
    """Return the spec of the id or directory `name`. Raises `KindofError` unless it is a DINOv2."""
    name, revision, config = resolve_pretrained(name, _SUGGESTION)
    if config.model_type not in ("dinov2", "dinov2_with_registers"):
        raise KindofError(f"backbone '{name}' is a {config.model_type}; give a DINOv2 such as {_SUGGESTION}")
    return BackboneSpec(id=name, revision=revision, width=config.hidden_size, patch=config.patch_size)


class Backbone(nn.Module):
    """Maps uint8 pixels [B, S, S, 3] to the packed format of `Features`."""

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.spec = spec
        self.vit = load_pretrained(spec).eval().requires_grad_(False)
        depth = self.vit.config.num_hidden_layers
        self.level_depths = [max(1, depth * level // LEVEL_COUNT) for level in range(1, LEVEL_COUNT + 1)]

    def quantize(self, ranges_path: Path) -> Self:
        """Convert the blocks to int8 in place, using the activation ranges in `ranges_path`."""
        encoder = self.vit.encoder
        blocks = [read_dinov2_block(block) for block in encoder.layer]
        head_count = self.vit.config.num_attention_heads
        encoder.layer = quantize_blocks(blocks, head_count, load_file(ranges_path), self.spec.int8_smoothing)
        return self

    def fix_input_size(self, size: int) -> None:
        """Precompute the position embeddings for `size` pixels: interpolation is slow and may not export."""
        embeddings = self.vit.embeddings
        tokens = torch.empty(1, 1 + (size // self.spec.patch) ** 2, self.vit.config.hidden_size)
        positions = embeddings.interpolate_pos_encoding(tokens, size, size).detach()
        embeddings.interpolate_pos_encoding = lambda *_: positions

    def forward(self, pixels: Tensor) -> Tensor:
        states = [self.vit.embeddings(normalize_pixels(pixels))]
        for block in self.vit.encoder.layer:
            states.append(block(states[-1]))
        levels = [self.vit.layernorm(states[depth]) for depth in self.level_depths]
        return pack_features(levels, pixels, int(pixels.shape[1]) // self.spec.patch)
