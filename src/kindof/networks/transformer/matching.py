"""Target assignment with static shapes: one-to-many for candidates, and one-to-one for queries.

Shapes are as in `dense_head`, with N padded targets, I padded ignore regions and C classes.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kindof.config.transformer import TransformerLossConfig
from kindof.networks.box_ops import compute_area, compute_intersection, compute_iou, gather_rows
from kindof.networks.structures import Targets
from kindof.networks.transformer.dense_head import ANCHORS, Candidates

MINED = -1
"""The class index of a mined box."""

_WINDOW_RADIUS = 2  # a target's positives come from a 5 x 5 window of cells in each block of candidates
_WINDOW_DIVISOR = 7  # that window's stride is the box's side divided by this
_MIN_HALF_SIDE = 0.75  # in cells, so that a tiny box contains a cell's center
_EPSILON = 1e-3
_TIE_TOLERANCE = 0.9999  # compiled code may compute the same claim twice, with different rounding


class PaddedTargets(NamedTuple):
    """The targets of a batch, by descending weight. Padding has weight 0."""

    boxes: Tensor  # [B, N, 4]
    classes: Tensor  # [B, N], or `MINED`
    weights: Tensor  # [B, N]
    ignore: Tensor  # [B, I, 4]
    labelled: Tensor  # [B, C], the classes that are exhaustively annotated in each image
    is_complete: Tensor  # [B], false if an image's objects of other classes were not mined

    @classmethod
    def from_targets(cls, targets: Sequence[Targets]) -> Self:
        """Pad `targets` to the largest count of objects and of ignore regions, and at least 1."""
        object_count = max(1, *(len(image.boxes) for image in targets))
        region_count = max(1, *(len(image.ignore) for image in targets))
        is_complete = targets[0].labelled.new_ones(())
        rows = []
        for image in targets:
            padding = object_count - len(image.boxes)
            boxes = F.pad(image.boxes, (0, 0, 0, padding))
            classes = F.pad(image.classes.masked_fill(~image.known, MINED), (0, padding), value=MINED)
            weights = F.pad(image.weights.clamp(max=1), (0, padding))
            ignore = F.pad(image.ignore, (0, 0, 0, region_count - len(image.ignore)))
            rows.append((boxes, classes, weights, ignore, image.labelled, is_complete))
        return cls(*map(torch.stack, zip(*rows, strict=True)))

    def is_ignored(self, boxes: Tensor) -> Tensor:
        """Return [B, n]: whether more than half of each of `boxes` [B, n, 4] lies in an ignore region."""
        intersection = compute_intersection(boxes[:, :, None], self.ignore[:, None]).amax(dim=2)
        return intersection > compute_area(boxes) / 2

    def can_be_negative(self, boxes: Tensor, near_iou: float) -> Tensor:
        """Return [B, n]: whether each of `boxes` [B, n, 4] is a negative of objectness unless it is matched.

        Where the targets are incomplete, only a box above `near_iou` with one of them is.
        """
        is_near = compute_iou(boxes[:, :, None], self.boxes[:, None]).amax(dim=2) > near_iou
        return (is_near | self.is_complete[:, None]) & ~self.is_ignored(boxes)


class CandidateMatches(NamedTuple):
    """Each target's best candidates, by descending fitness. Every field is [B, N, k]."""

    index: Tensor  # type: ignore[assignment]  # shadows tuple.index
    iou: Tensor
    is_positive: Tensor


class QueryMatches(NamedTuple):
    """Each query's nearest target, and each target's one positive query."""

    target_index: Tensor  # [B, Q]
    input_iou: Tensor  # [B, Q], of the query's input box with that target
    is_positive: Tensor  # [B, Q]
    query_index: Tensor  # [B, N], or -1


@torch.no_grad()
def match_candidates(
    candidates: Candidates, targets: PaddedTargets, grid_size: int, config: TransformerLossConfig
) -> CandidateMatches:
    """Match each target to its fittest `candidates`. A shared one goes to the higher weighted IoU."""
    index, is_inside = _list_window_cells(targets.boxes, grid_size)
    boxes = gather_rows(candidates.boxes, index.flatten(1)).view(*index.shape, 4)
    iou = compute_iou(boxes, targets.boxes[:, :, None])
    scores = candidates.logits.gather(1, index.flatten(1)).view_as(index).sigmoid()
    fitness = (iou + _EPSILON) ** config.candidate_iou_power * scores**config.candidate_score_power
    fitness = fitness * (is_inside & (targets.weights > 0)[..., None])
    fitness, best = fitness.topk(config.candidates_per_target, dim=-1)
    index = index.gather(2, best)
    iou = iou.gather(2, best)
    claims = (fitness > 0) * (iou + _EPSILON) * (1 + targets.weights[..., None])
    top_claims = scatter_maximum(claims, index, candidates.logits).gather(1, index.flatten(1))
    is_positive = (claims > 0) & (claims >= _TIE_TOLERANCE * top_claims.view_as(claims))
    return CandidateMatches(index, iou, is_positive)


def scatter_maximum(values: Tensor, index: Tensor, template: Tensor) -> Tensor:
    """Return [B, L] like `template`: the maximum of the `values` [B, N, k] at each `index`, or 0."""
    return torch.zeros_like(template).scatter_reduce(1, index.flatten(1), values.flatten(1), "amax")


def _list_window_cells(boxes: Tensor, grid_size: int) -> tuple[Tensor, Tensor]:
    """Return the candidate indices around each of `boxes`, and whether they are inside it: [B, N, 75]."""
    center = ((boxes[..., :2] + boxes[..., 2:]) / 2)[..., None]
    size = (boxes[..., 2:] - boxes[..., :2])[..., None]
    steps = torch.arange(-_WINDOW_RADIUS, _WINDOW_RADIUS + 1, device=boxes.device)
    indices = []
    masks = []
    start = 0
    for density, _ in ANCHORS:
        side = density * grid_size
        cells = (center * side).floor() + steps * (size * side / _WINDOW_DIVISOR).floor().clamp(min=1)
        is_inside = ((cells + 0.5) / side - center).abs() <= (size / 2).clamp(min=_MIN_HALF_SIDE / side)
        is_inside = is_inside & (cells >= 0) & (cells < side)
        cells = cells.clamp(0, side - 1).long()  # [B, N, 2, 5]: columns, then rows
        indices.append(start + (cells[..., 1, :, None] * side + cells[..., 0, None, :]).flatten(2))
        masks.append((is_inside[..., 1, :, None] & is_inside[..., 0, None, :]).flatten(2))
        start += side * side
    return torch.cat(indices, dim=-1), torch.cat(masks, dim=-1)


@torch.no_grad()
def match_queries(
    input_boxes: Tensor,
    boxes: Tensor,
    log_quality: Tensor,
    class_log_scores: Tensor,
    targets: PaddedTargets,
    config: TransformerLossConfig,
) -> QueryMatches:
    """Assign each query to the target that its `input_boxes` overlap most, and pick each target's fittest.

    If the output `boxes` chose the target, queries would drift to large objects and abandon small ones.
    """
    overlap = compute_iou(input_boxes[:, :, None], targets.boxes[:, None]) * (targets.weights > 0)[:, None]
    target_index = (overlap * (1 + config.label_priority * targets.weights)[:, None]).argmax(dim=2)
    input_iou = overlap.gather(2, target_index[..., None])[..., 0]
    classes = targets.classes.gather(1, target_index)
    class_log_score = class_log_scores.gather(2, classes.clamp(min=0)[..., None])[..., 0]
    log_score = log_quality + (classes != MINED) * class_log_score
    iou = compute_iou(boxes, gather_rows(targets.boxes, target_index))
    fitness = iou**config.query_iou_power * (config.query_score_power * log_score).exp()
    fitness = fitness * (input_iou > config.min_positive_iou)
    is_assigned = target_index[..., None] == torch.arange(overlap.shape[2], device=boxes.device)
    top_fitness, query_index = (is_assigned * fitness[..., None]).max(dim=1)
    query_index = query_index.masked_fill(top_fitness <= 0, -1)
    is_positive = query_index.gather(1, target_index) == torch.arange(boxes.shape[1], device=boxes.device)
    return QueryMatches(target_index, input_iou, is_positive, query_index)
