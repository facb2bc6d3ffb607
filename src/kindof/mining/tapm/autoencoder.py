"""TAPM's autoencoder and its latent class prototypes. Shapes: N boxes, L levels, P grid cells, C channels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import roi_align

from kindof.config.mining import TapmConfig


def pool_region_tokens(feature_maps: Sequence[Tensor], boxes: Tensor, grid_size: int) -> Tensor:
    """Apply RoIAlign to each of `feature_maps` [C, H, W] at normalized `boxes`. Returns [N, L, P, C]."""
    grids = []
    for level in feature_maps:
        regions = boxes * boxes.new_tensor(level.shape[:0:-1] * 2)
        grids.append(roi_align(level[None].float(), [regions], grid_size, sampling_ratio=2, aligned=True))
    return torch.stack(grids, dim=1).flatten(3).transpose(2, 3)


def assign_levels(sides: Tensor, level_side_lengths: Sequence[int], level_count: int) -> Tensor:
    """Return each box's feature level, given the square roots `sides` of the box areas in pixels."""
    return torch.bucketize(sides, sides.new_tensor(level_side_lengths)).clamp(max=level_count - 1)


class CrossLevelAutoencoder(nn.Module):
    """Reconstructs a box's tokens from one latent vector. `sample` [N, L, P, C] sets the standardization."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, sample: Tensor, config: TapmConfig) -> None:
        super().__init__()
        _, level_count, cell_count, channels = sample.shape
        width = config.head_count * config.head_width
        self.max_gate = config.max_gate
        self.register_buffer("mean", sample.float().mean(dim=(0, 2))[:, None])
        self.register_buffer("deviation", sample.float().std(dim=(0, 2), correction=0)[:, None] + 1e-3)
        self.inputs = nn.ModuleList(nn.Linear(channels, width) for _ in range(level_count))
        self.outputs = nn.ModuleList(nn.Linear(width, channels) for _ in range(level_count))
        self.gate = nn.Sequential(nn.Linear(channels, width), nn.ReLU(), nn.Linear(width, channels))
        self.proposal_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.3 * torch.randn(1, level_count * cell_count, width))
        sizes = width, config.head_count, 2 * width, 0.0
        layers = (nn.TransformerEncoderLayer(*sizes, batch_first=True) for _ in range(config.encoder_layers))
        self.encoder = nn.Sequential(*layers)
        self.decoder = nn.TransformerDecoderLayer(*sizes, batch_first=True)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Map `tokens` [N, L, P, C] to latents [N, width] and L1 reconstruction errors [N, L]."""
        x = (tokens - self.mean) / self.deviation
        embedded = torch.cat([layer(x[:, level]) for level, layer in enumerate(self.inputs)], dim=1)
        sequence = torch.cat([self.proposal_token.expand(len(x), -1, -1), embedded + self.positions], dim=1)
        latent = self.encoder(sequence)[:, :1]
        decoded = self.decoder(self.positions.expand(len(x), -1, -1), latent).unflatten(1, x.shape[1:3])
        levels = [layer(decoded[:, level]) for level, layer in enumerate(self.outputs)]
        reconstruction = torch.stack(levels, dim=1)
        gate = self.max_gate * self.gate(x.mean(dim=2, keepdim=True)).sigmoid()
        error = (1 - gate) * (reconstruction - x).abs()  # the error of gate * x + (1 - gate) * reconstruction
        return latent[:, 0].float().clone(), error.float().mean(dim=(2, 3))


def update_prototype(previous: Tensor | None, known_latents: Tensor, momentum: float) -> Tensor:
    """Return the normalized moving average of known latents, after the batch `known_latents`."""
    mean = F.normalize(known_latents.detach(), dim=1).mean(dim=0)
    return F.normalize(mean if previous is None else mean.lerp(previous, momentum), dim=0)


def compute_contrastive_loss(latents: Tensor, known: Tensor, prototype: Tensor, margin: float) -> Tensor:
    """Average d ** 2 for `known` boxes and max(0, `margin` - d) ** 2 for others, with d = 1 - cosine."""
    distance = 1 - F.cosine_similarity(latents, prototype[None])
    return torch.where(known, distance, (margin - distance).clamp(min=0)).square().mean()


def compute_class_prototypes(latents: Tensor, classes: Tensor) -> Tensor:
    """Return the normalized mean latent of each class that occurs in `classes`."""
    unit_latents = F.normalize(latents, dim=1)
    means = [unit_latents[classes == class_index].mean(dim=0) for class_index in classes.unique()]
    return F.normalize(torch.stack(means), dim=1)


def compute_alignment(latents: Tensor, prototypes: Tensor) -> Tensor:
    """Return [N], the highest cosine similarity with one of `prototypes`, rescaled to [0, 1]."""
    return ((1 + (F.normalize(latents, dim=1) @ prototypes.T).amax(dim=1)) / 2).clamp(0, 1)
