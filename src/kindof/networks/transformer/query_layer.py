"""One layer of the query decoder. Shapes are as in `dense_head`, with H attention heads and P points."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kindof.networks.box_ops import compute_intersection
from kindof.networks.sizes import compute_grid_size
from kindof.networks.transformer.dense_head import build_mlp

# These values, and the scale factors in `QueryLayer`, are part of the function that the weights define.
_HEAD_COUNT = 8
_INITIAL_RADII = ((0.4, 0.8, 1.0, 1.2), (0.15, 0.5, 0.9, 1.5))  # of each level's points, in half box sides
_POINT_COUNT = 4
_RELATION_COUNT = 8
_MIN_SIDE = 2e-3
_MAX_EDGE_SHIFT = 0.3  # in one layer, as a fraction of the box's side


class LayerOutput(NamedTuple):
    """The predictions of one decoder layer."""

    state: Tensor  # [B, Q, W], normalized
    boxes: Tensor  # [B, Q, 4]
    objectness: Tensor  # [B, Q], logit of being the one best box on an object; duplicates are negatives
    iou: Tensor  # [B, Q], logit of the IoU with the nearest object; it has no negatives


class QueryLayer(nn.Module):
    """Self-attention that is biased by box overlaps, deformable attention in each box, and a box update."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.position = build_mlp(8, width, width, zero_output=False)
        self.relation = nn.Parameter(0.3 * torch.randn(_HEAD_COUNT, _RELATION_COUNT))
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_output = nn.Linear(width, width)
        self.offsets = nn.Linear(width, _HEAD_COUNT * 2 * _POINT_COUNT * 2)
        self.weights = nn.Linear(width, _HEAD_COUNT * 2 * _POINT_COUNT)
        self.sampling_output = nn.Linear(width, width)
        self.mlp = build_mlp(width, 3 * width, width, zero_output=False)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
        self.box_head = build_mlp(width, width, 4, zero_output=True)
        self.score_head = build_mlp(width, width // 2, 2, zero_output=True)

        # Each head starts with its points on a ray from the box's center.
        angles = torch.arange(_HEAD_COUNT) * 2 * math.pi / _HEAD_COUNT
        rays = torch.stack([angles.cos(), angles.sin()], dim=-1)
        rays = rays / rays.abs().amax(dim=-1, keepdim=True)
        self.offsets.bias.data = (rays[:, None, None] * torch.tensor(_INITIAL_RADII)[..., None]).flatten()
        for parameter in (self.offsets.weight, self.weights.weight, self.weights.bias):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, boxes: Tensor, logits: Tensor, values: Tensor) -> tuple[Tensor, LayerOutput]:
        """Update the queries `x` [B, Q, W], which have `boxes` and objectness `logits`, from `values`."""
        center = (boxes[..., :2] + boxes[..., 2:]) / 2
        size = (boxes[..., 2:] - boxes[..., :2]).clamp(min=_MIN_SIDE)
        overlaps = _compute_pairwise_overlaps(boxes, size[..., 0] * size[..., 1])
        # [B, 1, Q, Q], near 1 if the column's query scores higher than the row's, and near -1 if lower.
        order = (3 * (logits[:, None] - logits[:, :, None])).tanh()[:, None]
        better_overlaps = (overlaps[:, :3] * order.clamp(min=0)).amax(dim=-1).transpose(1, 2)
        geometry = [2 * center - 1, size.log() / 2 + 1, logits[..., None] / 3, 2 * better_overlaps]
        x = x + self.position(torch.cat(geometry, dim=-1))
        x = x + self._attend_to_queries(self.norms[0](x), torch.cat([overlaps, overlaps * order], dim=1))
        x = x + self._attend_to_values(self.norms[1](x), center, size, values)
        x = x + self.mlp(self.norms[2](x))

        state = self.norms[3](x)
        shift = _MAX_EDGE_SHIFT * (0.25 * self.box_head(state).float()).tanh()
        residual, iou = self.score_head(state).float().unbind(dim=-1)
        return x, LayerOutput(state, boxes + shift * size.repeat(1, 1, 2), 0.7 * logits - 1 + residual, iou)

    def _attend_to_queries(self, x: Tensor, relations: Tensor) -> Tensor:
        """Apply self-attention, with a bias that is linear in `relations` [B, 8, Q, Q]."""
        query, key, value = self.qkv(x).unflatten(-1, (3, _HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4).unbind()
        bias = torch.bmm(8 * self.relation.expand(x.shape[0], -1, -1), relations.flatten(2))
        logits = query @ key.transpose(-1, -2) * int(query.shape[-1]) ** -0.5
        attention = (logits + bias.view_as(logits)).softmax(dim=-1)
        return self.attention_output((attention @ value).transpose(1, 2).flatten(2))

    def _attend_to_values(self, x: Tensor, center: Tensor, size: Tensor, values: Tensor) -> Tensor:
        offsets = self.offsets(x).float().unflatten(-1, (_HEAD_COUNT, 2, _POINT_COUNT, 2))
        points = center[:, :, None, None, None] + offsets * size[:, :, None, None, None] / 2
        weights = self.weights(x).unflatten(-1, (_HEAD_COUNT, -1)).softmax(dim=-1).unflatten(-1, (2, -1))
        return self.sampling_output(sample_values(values, points, weights))


def _compute_pairwise_overlaps(boxes: Tensor, area: Tensor) -> Tensor:
    """Return [B, 4, Q, Q]: the IoU, the intersection over the row's and the column's area, and IoU²."""
    intersection = compute_intersection(boxes[:, :, None], boxes[:, None])
    iou = intersection / (area[:, :, None] + area[:, None] - intersection)
    return torch.stack([iou, intersection / area[:, :, None], intersection / area[:, None], iou * iou], dim=1)


def sample_values(values: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """Return [B, Q, W]: for each head, the weighted sum of bilinear samples of its channels in `values`.

    This equals `grid_sample` with zero padding, but reads contiguous rows and both levels at once.

    Args:
        values: [B, V, W], the fine and the coarse level.
        points: [B, Q, H, 2, P, 2], xy as fractions of the image, for each head and level.
        weights: [B, Q, H, 2, P]
    """
    batch_size, value_count, width = values.shape
    grid_size = compute_grid_size(value_count // 5)
    level = torch.arange(2, device=values.device)[:, None, None]
    side = grid_size * (2 - level)
    x = points[..., :1] * side - 0.5
    y = points[..., 1:] * side - 0.5
    corner = torch.arange(4, device=values.device)
    column = x.detach().floor() + corner % 2
    row = y.detach().floor() + corner // 2
    is_inside = (column >= 0) & (column < side) & (row >= 0) & (row < side)
    weights = weights[..., None] * (1 - (x - column).abs()) * (1 - (y - row).abs()) * is_inside

    location = torch.where(is_inside, row * side + column, 0).long() + 4 * grid_size * grid_size * level
    image = torch.arange(batch_size, device=values.device)[:, None, None, None]
    head = torch.arange(_HEAD_COUNT, device=values.device)[:, None]
    index = (image * value_count + location.flatten(3)) * _HEAD_COUNT + head  # [B, Q, H, 2 * P * 4]
    samples = values.reshape(-1, width // _HEAD_COUNT).index_select(0, index.flatten())
    return (samples.unflatten(0, index.shape) * weights.flatten(3)[..., None]).sum(dim=3).flatten(2)
