"""The losses of the transformer network and of the class scores on its queries. Shapes are as in `matching`.

A detection's score is objectness times class score. The objectness is class-agnostic, and learns which boxes
are duplicates, parts or groups of objects. The class scores learn from every query on an object.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kindof.config.transformer import TransformerConfig, TransformerLossConfig
from kindof.networks.box_ops import compute_area, compute_intersection, compute_iou, gather_rows
from kindof.networks.structures import Losses
from kindof.networks.transformer.dense_head import Candidates
from kindof.networks.transformer.matching import (
    MINED,
    CandidateMatches,
    PaddedTargets,
    QueryMatches,
    match_candidates,
    scatter_maximum,
)
from kindof.networks.transformer.query_layer import LayerOutput

_EPSILON = 1e-7
_MIN_DRIFT_SIDE = 0.01


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the sum of `values * weights` over the sum of `weights`, which is at least 1."""
    return (values * weights).sum() / weights.sum().clamp(min=1)


def compute_quality_loss(
    log_score: Tensor, log_complement: Tensor, quality: Tensor, weight: Tensor, focal_power: float
) -> Tensor:
    """Return the elementwise loss of a score that is a positive by `weight` and a negative by 1 - `weight`.

    A positive regresses its `quality`, and a negative has a focal loss. This is how TAPM routes a mined box.
    """
    positive = quality * log_score + (1 - quality) * log_complement
    negative = (focal_power * log_score.detach()).exp() * log_complement
    return -weight * positive - (1 - weight) * negative


def _compute_logit_loss(logits: Tensor, quality: Tensor, weight: Tensor, focal_power: float) -> Tensor:
    return compute_quality_loss(F.logsigmoid(logits), F.logsigmoid(-logits), quality, weight, focal_power)


def _compute_box_loss(boxes: Tensor, expected: Tensor, config: TransformerLossConfig) -> Tensor:
    """Return the weighted sum of the GIoU and L1 losses. Unlike torchvision's, it has no masked writes."""
    intersection = compute_intersection(boxes, expected)
    union = (compute_area(boxes) + compute_area(expected) - intersection).clamp(min=_EPSILON)
    hull_size = boxes[..., 2:].maximum(expected[..., 2:]) - boxes[..., :2].minimum(expected[..., :2])
    hull = (hull_size[..., 0] * hull_size[..., 1]).clamp(min=_EPSILON)
    giou = intersection / union - (hull - union) / hull
    return config.giou_weight * (1 - giou) + config.l1_weight * (boxes - expected).abs().sum(dim=-1)


def _get_box_weights(targets: PaddedTargets, config: TransformerLossConfig) -> Tensor:
    return torch.where(targets.classes == MINED, config.mined_box_weight * targets.weights, targets.weights)


def compute_candidate_losses(
    candidates: Candidates, targets: PaddedTargets, config: TransformerLossConfig
) -> tuple[Losses, CandidateMatches]:
    """Return the dense head's losses for `candidates`, and their matches."""
    matches = match_candidates(candidates, targets, math.isqrt(candidates.logits.shape[1] // 6), config)
    index, iou, is_positive = matches
    positive_weights = is_positive * targets.weights[..., None]
    quality = scatter_maximum(is_positive * iou, index, candidates.logits)
    weights = scatter_maximum(positive_weights, index, candidates.logits)
    score_loss = _compute_logit_loss(candidates.logits, quality, weights, config.focal_power)
    is_counted = (weights > 0) | targets.can_be_negative(candidates.boxes.detach(), config.near_iou)
    boxes = gather_rows(candidates.boxes, index.flatten(1)).view(*index.shape, 4)
    box_loss = _compute_box_loss(boxes, targets.boxes[:, :, None], config)
    box_weights = is_positive * _get_box_weights(targets, config)[..., None] * (config.base_box_weight + iou)
    losses = {
        "candidate_score": (score_loss * is_counted).sum() / positive_weights.sum().clamp(min=1),
        "candidate_box": compute_weighted_mean(box_loss, box_weights),
    }
    return losses, matches


def compute_layer_losses(
    input_boxes: Tensor,
    layers: list[LayerOutput],
    matches: QueryMatches,
    targets: PaddedTargets,
    config: TransformerConfig,
) -> Losses:
    """Return the class-agnostic losses of the decoder's `layers`, each summed over the layers."""
    settings = config.losses
    boxes = torch.stack([layer.boxes for layer in layers])
    objectness = torch.stack([layer.objectness for layer in layers])
    iou_logits = torch.stack([layer.iou for layer in layers])
    target_index, input_iou, is_positive, _ = matches
    target_boxes = gather_rows(targets.boxes, target_index)
    weights = targets.weights.gather(1, target_index)
    iou = compute_iou(boxes.detach(), target_boxes)
    quality = iou**settings.quality_power
    score_loss = _compute_logit_loss(objectness, quality, is_positive * weights, settings.focal_power)
    score_loss = score_loss * (is_positive | targets.can_be_negative(input_boxes, settings.near_iou))
    iou_loss = F.binary_cross_entropy_with_logits(iou_logits, iou, reduction="none")

    box_weights = is_positive + settings.duplicate_box_weight * (input_iou > config.background_iou)
    box_weights = box_weights * (settings.base_box_weight + input_iou)
    box_weights = box_weights * _get_box_weights(targets, settings).gather(1, target_index)
    # A box without a target may be on an unknown object, so it is trained not to move.
    sides = (input_boxes[..., 2:] - input_boxes[..., :2]).clamp(min=_MIN_DRIFT_SIDE).repeat(1, 1, 2)
    drift = ((boxes - input_boxes) / sides).square().sum(dim=-1)
    return {
        "query_score": score_loss.sum() / targets.weights.sum().clamp(min=1),
        "query_iou": compute_weighted_mean(iou_loss, (input_iou > settings.near_iou) * weights),
        "query_box": compute_weighted_mean(_compute_box_loss(boxes, target_boxes, settings), box_weights),
        "query_drift": compute_weighted_mean(drift, (box_weights == 0).float()),
    }


def compute_class_losses(
    last_layer: LayerOutput,
    log_scores: Tensor,
    class_paths: Tensor,
    matches: QueryMatches,
    targets: PaddedTargets,
    config: TransformerConfig,
) -> Losses:
    """Return the losses of a hierarchical head's `log_scores` [B, Q, nodes].

    `class_paths` [C, nodes] marks each class and its ancestors.
    """
    settings = config.losses
    class_count = len(class_paths)
    boxes = last_layer.boxes.detach()
    classes = targets.classes.gather(1, matches.target_index)
    weights = targets.weights.gather(1, matches.target_index)
    iou = compute_iou(boxes, gather_rows(targets.boxes, matches.target_index))
    known_weights = (targets.classes != MINED) * targets.weights
    known_count = known_weights.sum().clamp(min=1)
    is_known = classes != MINED
    is_on_object = iou > config.positive_iou
    is_counted = matches.is_positive | ~targets.is_ignored(boxes)
    path = class_paths[classes.clamp(min=0)] & is_known[..., None]

    # The product of objectness and class score is high only for the positive query of a labelled object.
    log_quality = F.logsigmoid(last_layer.objectness)
    log_joint = log_quality[..., None] + log_scores[..., :class_count]
    is_correct = matches.is_positive[..., None] & path[..., :class_count]
    quality = iou[..., None] ** settings.quality_power
    joint_loss = compute_quality_loss(
        log_joint, _compute_log_complement(log_joint), quality, is_correct.float(), settings.focal_power
    )
    is_supervised = (targets.labelled[:, None] | (is_known & is_on_object)[..., None]) & is_counted[..., None]

    # Every query on a labelled object learns its class and that class's ancestors.
    log_complement = _compute_log_complement(log_scores)
    node_loss = -torch.where(path, log_scores, log_complement)
    path_loss = node_loss[..., :class_count].sum(-1)
    path_loss = path_loss + settings.group_weight * node_loss[..., class_count:].sum(-1)

    # Other queries have no labelled class. As in TARO, their groups are free unless they hold no object.
    known_iou = compute_iou(boxes[:, :, None], targets.boxes[:, None]) * (known_weights > 0)[:, None]
    is_other = (known_iou.amax(dim=2) < settings.near_iou) & ~(matches.is_positive & is_known) & is_counted
    is_empty = (iou < settings.near_iou) & (log_quality.exp() < config.empty_quality)
    is_empty = is_empty & targets.labelled.any(dim=1, keepdim=True)
    negative_loss = -log_scores.detach().exp().square() * log_complement
    class_weights = settings.background_weight + (~is_known & is_on_object) * weights
    rejection = class_weights * (negative_loss[..., :class_count] * targets.labelled[:, None]).sum(-1)
    rejection = rejection + settings.empty_weight * is_empty * negative_loss[..., class_count:].sum(-1)
    return {
        "detection": (joint_loss * is_supervised).sum() / known_count,
        "class_path": compute_weighted_mean(path_loss, (is_known & is_on_object) * iou),
        "rejection": (rejection * is_other).sum() / known_count,
    }


def _compute_log_complement(log_score: Tensor) -> Tensor:
    return torch.log(1 + 1e-6 - log_score.exp())
