"""Box overlap, matching and pooling in PyTorch. All boxes are xyxy."""

from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor


class Overlaps(NamedTuple):
    """Pairwise overlaps of two sets of boxes."""

    iou: Tensor  # [N, M]
    containment: Tensor  # [N, M], the intersection over the first box's area


def compute_overlaps(boxes: Tensor, other_boxes: Tensor) -> Overlaps:
    """Return the pairwise overlaps of `boxes` [N, 4] and `other_boxes` [M, 4], faster than torchvision."""
    ax1, ay1, ax2, ay2 = boxes[:, None].unbind(-1)
    bx1, by1, bx2, by2 = other_boxes.T.contiguous().unbind()
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    intersection = width * (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    area = ((ax2 - ax1) * (ay2 - ay1)).clamp(min=1e-12)
    return Overlaps(intersection / (area + (bx2 - bx1) * (by2 - by1) - intersection), intersection / area)


def compute_area(boxes: Tensor) -> Tensor:
    """Return the areas of `boxes` [..., 4]."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection(a: Tensor, b: Tensor) -> Tensor:
    """Return the intersection areas of the boxes `a` and `b` [..., 4], which are broadcast together."""
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])
    return width.clamp(min=0) * height.clamp(min=0)


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU of the boxes `a` and `b` [..., 4], which are broadcast together."""
    intersection = compute_intersection(a, b)
    return intersection / (compute_area(a) + compute_area(b) - intersection).clamp(min=1e-9)


def gather_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return [B, n, C], the rows of `values` [B, N, C] at `index` [B, n]."""
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[-1]))


def find_best_match(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's maximum of `scores` [N, M] and its column; 0 and -1 if no score is positive."""
    best, column = torch.cat([scores.new_zeros(len(scores), 1), scores], dim=1).max(dim=1)
    return best, column - 1


def is_in_regions(boxes: Tensor, regions: Tensor) -> Tensor:
    """Return [N]: whether more than half of each of `boxes` lies in one of `regions`."""
    containment, _ = find_best_match(compute_overlaps(boxes, regions).containment)
    return containment > 0.5


def compute_centerness(points: Tensor, boxes: Tensor) -> Tensor:
    """Return [N], FCOS centerness of `points` [N, 2] in `boxes` [N, 4], which is 0 outside the box."""
    left_top = points - boxes[:, :2]
    right_bottom = boxes[:, 2:] - points
    min_distances = torch.minimum(left_top, right_bottom).clamp(min=0)
    max_distances = torch.maximum(left_top, right_bottom).clamp(min=1e-9)
    return (min_distances / max_distances).prod(dim=1).sqrt()


def match_hungarian(cost: Tensor) -> Tensor:
    """Return [Q], each query's object in the minimum-cost matching for `cost` [Q, G], or -1."""
    rows, columns = linear_sum_assignment(cost.detach().float().nan_to_num().cpu().numpy())
    target_index = torch.full((len(cost),), -1)
    target_index[rows] = torch.from_numpy(columns)
    return target_index.to(cost.device)


def compute_token_centers(grid_size: int, device: torch.device) -> Tensor:
    """Return [T, 2], the xy of each of `grid_size` ** 2 tokens as fractions of the image, in row order."""
    steps = (torch.arange(grid_size, device=device) + 0.5) / grid_size
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=-1).flatten(0, 1)


def compute_pooling_weights(boxes: Tensor, grid_size: int, shrink: float = 1.0) -> Tensor:
    """Return [..., T], the fraction of each of `boxes` [..., 4], scaled by `shrink`, on each token."""
    center = (boxes[..., :2] + boxes[..., 2:])[..., None] * (grid_size / 2)
    half_size = ((boxes[..., 2:] - boxes[..., :2])[..., None] * (shrink * grid_size / 2)).clamp(min=1e-2)
    edges = torch.arange(grid_size, device=boxes.device)
    spans = torch.minimum(center + half_size, edges + 1) - torch.maximum(center - half_size, edges)
    spans = spans.clamp(min=0)  # [..., 2, grid_size]
    spans = spans / spans.sum(dim=-1, keepdim=True).clamp(min=1e-6)
    return (spans[..., 1, :, None] * spans[..., 0, None, :]).flatten(-2)
