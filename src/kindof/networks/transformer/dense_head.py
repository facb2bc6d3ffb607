"""A two-level neck, a dense proposal head, and the selection of queries from its candidates.

Shapes: B images with a G x G grid of tokens, W channels and Q queries. There are V = 5 G² feature locations:
2G x 2G fine ones, and then G x G coarse ones. There are L = 6 G² candidates: one for each fine location, and
then two blocks with one for each coarse location. Boxes are xyxy, as fractions of the image.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from kindof.config.transformer import TransformerConfig
from kindof.networks.backbones.tuned_vit import DETAIL_WIDTH, split_cells
from kindof.networks.box_ops import compute_iou, compute_token_centers, gather_rows
from kindof.networks.sizes import compute_grid_size, limit_size

ANCHORS = ((2, 3.0), (1, 5.0), (1, 13.0))
"""For each block of candidates: its cells along a token's side, and its anchor's side in those cells."""

_PRIOR_LOGIT = -4.6  # an untrained candidate scores 0.01
_LOG_SCALE_RANGE = (-4, 3)  # of a box's side, relative to its anchor
_SUPPRESSION_PENALTY = 100  # exceeds the range of the logits
_EPSILON = 1e-12


class Candidates(NamedTuple):
    """The dense head's outputs."""

    values: Tensor  # [B, V, W], the features that queries sample
    boxes: Tensor  # [B, L, 4]
    logits: Tensor  # [B, L], of the box's IoU with a known or a mined object

    def gather_values(self, candidate_index: Tensor) -> Tensor:
        """Return [B, n, W], the features at the locations of the candidates `candidate_index` [B, n]."""
        value_count = self.values.shape[1]
        is_last_block = candidate_index >= value_count
        index = torch.where(is_last_block, candidate_index - value_count // 5, candidate_index)
        return gather_rows(self.values, index)


def build_mlp(input_width: int, hidden_width: int, output_width: int, zero_output: bool) -> nn.Sequential:
    """Return a two-layer perceptron. With `zero_output`, it initially outputs 0."""
    output = nn.Linear(hidden_width, output_width)
    if zero_output:
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
    return nn.Sequential(nn.Linear(input_width, hidden_width), nn.ReLU(), output)


class _ConvBlock(nn.Module):
    """A residual block of three convolutions on [B, H, W, C]."""

    def __init__(self, width: int, inner_width: int, first_kernel_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.layers = nn.Sequential(
            nn.Conv2d(width, inner_width, first_kernel_size, padding=first_kernel_size // 2),
            nn.ReLU(),
            nn.Conv2d(inner_width, inner_width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(inner_width, width, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(self.norm(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class DenseHead(nn.Module):
    """Maps a `TunedVit`'s features, whose first `token_width` channels are tokens, to `Candidates`."""

    def __init__(self, token_width: int, width: int) -> None:
        super().__init__()
        self.token_width = token_width
        fine_width = 3 * width // 8
        self.fuse = nn.Sequential(nn.Linear(token_width, width), nn.LayerNorm(width))
        coarse_blocks = [_ConvBlock(width, width // 2, first_kernel_size=1) for _ in range(2)]
        self.coarse = nn.Sequential(*coarse_blocks, nn.LayerNorm(width))
        self.upsample = nn.Linear(width, 4 * fine_width)
        self.detail = nn.Linear(DETAIL_WIDTH, fine_width)
        fine_block = _ConvBlock(fine_width, fine_width, first_kernel_size=3)
        self.fine = nn.Sequential(fine_block, nn.LayerNorm(fine_width))
        self.widen = nn.Linear(fine_width, width)
        self.fine_head = build_mlp(fine_width, fine_width, 5, zero_output=True)
        self.coarse_head = build_mlp(width, width, 2 * 5, zero_output=True)

    def forward(self, features: Tensor) -> Candidates:
        grid_size = compute_grid_size(features.shape[1])
        features = features.unflatten(1, (grid_size, grid_size))
        coarse = self.coarse(self.fuse(features[..., : self.token_width]))
        detail = self.detail(split_cells(features[..., self.token_width :]))
        fine = self.fine(split_cells(self.upsample(coarse)) + detail).flatten(1, 2)
        context = coarse[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1).flatten(1, 4)
        coarse = coarse.flatten(1, 2)
        values = torch.cat([self.widen(fine) + context, coarse], dim=1)

        raw = torch.cat([self.fine_head(fine), *self.coarse_head(coarse).chunk(2, dim=-1)], dim=1).float()
        anchor_centers, anchor_half_sides = _build_anchors(grid_size, raw.device)
        half_size = anchor_half_sides * raw[..., 2:4].clamp(*_LOG_SCALE_RANGE).exp()
        center = anchor_centers + raw[..., :2] * half_size.detach()
        boxes = torch.cat([center - half_size, center + half_size], dim=-1)
        return Candidates(values.float(), boxes, raw[..., 4] + _PRIOR_LOGIT)


def _build_anchors(grid_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the center and the half size of each candidate's anchor, both [L, 2]."""
    centers = []
    half_sizes = []
    for density, anchor_side in ANCHORS:
        centers.append(compute_token_centers(density * grid_size, device))
        half_sizes.append(torch.ones_like(centers[-1]) * (anchor_side / (density * grid_size) / 2))
    return torch.cat(centers), torch.cat(half_sizes)


def select_candidates(
    boxes: Tensor, logits: Tensor, query_count: int, config: TransformerConfig
) -> tuple[Tensor, Tensor]:
    """Return the indices [B, Q] of the best distinct candidates, and their boxes [B, Q, 4] after voting.

    This is Fast NMS, which has static shapes: a candidate that overlaps any better one is ranked last.
    """
    logits, index = logits.topk(limit_size(logits.shape[1], config.candidate_count), dim=1)
    boxes = gather_rows(boxes, index).clamp(0, 1)
    max_iou = compute_iou(boxes[:, :, None], boxes[:, None]).triu(1).amax(dim=1)
    ranking = torch.where(max_iou > config.nms_iou, logits - _SUPPRESSION_PENALTY, logits)
    selected = ranking.topk(limit_size(logits.shape[1], query_count), dim=1).indices
    selected_boxes = gather_rows(boxes, selected)
    agreement = (compute_iou(selected_boxes[:, :, None], boxes[:, None]) - config.nms_iou).clamp(min=0)
    votes = agreement * logits.sigmoid().square()[:, None]
    with torch.autocast(boxes.device.type, enabled=False):  # coordinates need more than 8 bits
        voted = (votes @ boxes + _EPSILON * selected_boxes) / (votes.sum(dim=-1, keepdim=True) + _EPSILON)
    return index.gather(1, selected), voted
