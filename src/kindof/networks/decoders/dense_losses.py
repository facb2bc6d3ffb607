"""Target assignment and losses of the dense box decoder. Shapes: T tokens, K candidates, G objects."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import generalized_box_iou_loss

from kindof.config.decoders import DenseDecoderConfig as Config
from kindof.networks.box_ops import compute_overlaps, compute_token_centers, find_best_match
from kindof.networks.structures import Losses, TargetList, Targets, average_count

SLOT_COUNT = 3  # candidates per token


class Candidates(NamedTuple):
    """The dense decoder's output."""

    boxes: Tensor  # [B, K, 4]
    iou: Tensor  # [B, K] logits, trained only near objects, so an unlabelled object is never a negative
    foreground: Tensor  # [B, K] logits of a known object
    objectness: Tensor  # [B, K] logits of a known or a mined object

    @property
    def logits(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.iou, self.foreground, self.objectness


class CandidateTargets(NamedTuple):
    """A target and a loss weight for each output of each candidate."""

    box: Tensor
    box_weight: Tensor
    iou: Tensor
    iou_weight: Tensor
    foreground: Tensor
    foreground_weight: Tensor
    objectness: Tensor
    objectness_weight: Tensor
    routed_weight: Tensor  # with which a positive of a mined box is also background
    is_known: Tensor  # a positive of a known object
    is_near_known: Tensor  # eligible for a known object


def compute_candidate_losses(
    candidates: Candidates, targets: TargetList, config: Config, route_mined: bool = False
) -> Losses:
    """Return the losses of `candidates`, normalized by known objects so that mined ones only add loss.

    With `route_mined`, a mined box of weight s is also background by 1 - s, as in TAPM.
    """
    images = zip(candidates.boxes.detach(), targets, strict=True)
    per_image = [assign_candidates(boxes, image, config) for boxes, image in images]
    expected = CandidateTargets(*map(torch.stack, zip(*per_image, strict=True)))
    known_weight = average_count((expected.box_weight * expected.is_known).sum(), len(targets))
    is_positive = expected.box_weight > 0
    boxes = candidates.boxes[is_positive]
    target_boxes = expected.box[is_positive]
    weight = expected.box_weight[is_positive]
    token_side_length = math.sqrt(SLOT_COUNT / is_positive.shape[1])
    sides = (target_boxes[:, 2:] - target_boxes[:, :2]).clamp(min=token_side_length).repeat(1, 2)

    iou_loss = F.binary_cross_entropy_with_logits(
        candidates.iou, expected.iou, expected.iou_weight, reduction="sum"
    )
    giou_loss = (generalized_box_iou_loss(boxes, target_boxes) * weight).sum()
    l1_loss = (((boxes - target_boxes).abs() / sides).mean(dim=1) * weight).sum()
    foreground_loss = _sum_focal_loss(candidates.foreground, expected.foreground, expected.foreground_weight)
    objectness_loss = _sum_focal_loss(candidates.objectness, expected.objectness, expected.objectness_weight)
    if route_mined:
        zeros = torch.zeros_like(expected.objectness)
        objectness_loss += _sum_focal_loss(candidates.objectness, zeros, expected.routed_weight)
    return {
        "giou": giou_loss / known_weight,
        "relative_l1": l1_loss / known_weight,
        "iou": iou_loss / average_count(expected.is_near_known.sum(), len(targets)),
        "foreground": foreground_loss / known_weight,
        "thing": objectness_loss / known_weight,  # in `loss_weights`, `objectness` is the head's loss
    }


def compute_distillation_loss(
    student: Candidates, teacher: Candidates, targets: TargetList, config: Config
) -> Tensor:
    """Return the scalar loss of `student` against `teacher`, over candidates ineligible for `targets`."""
    grid_size = math.isqrt(student.boxes.shape[1] // SLOT_COUNT)
    eligible_masks = [_find_eligible_candidates(image.boxes, grid_size, config)[0] for image in targets]
    is_unlabelled = torch.stack([~is_eligible.any(dim=0) for is_eligible in eligible_masks])
    weight = is_unlabelled * (teacher.objectness.sigmoid().square() + config.min_distillation_weight)
    sides = (teacher.boxes[..., 2:] - teacher.boxes[..., :2]).clamp(min=1 / grid_size).repeat(1, 1, 2)
    box_error = ((student.boxes - teacher.boxes).abs() / sides).sum(dim=-1)
    logit_error = (torch.stack(student.logits) - torch.stack(teacher.logits)).square().mean(dim=0)
    return (weight * (box_error + logit_error)).sum() / weight.sum().clamp(min=1)


def _sum_focal_loss(logits: Tensor, quality: Tensor, weight: Tensor) -> Tensor:
    """Return the quality focal loss (Li et al., 2020) of `logits` against `quality`, summed with `weight`."""
    entropy = F.binary_cross_entropy_with_logits(logits, quality, weight, reduction="none")
    return (entropy * (logits.sigmoid() - quality).square()).sum()


def _find_eligible_candidates(objects: Tensor, grid_size: int, config: Config) -> tuple[Tensor, Tensor]:
    """Return [G, K] whether a candidate is inside one of `objects` and of its size, and [G, K] centrality."""
    centers = compute_token_centers(grid_size, objects.device)
    sizes = objects[:, 2:] - objects[:, :2]
    x, y = (  # [G, T] distances from the object's center, 1 at its edge
        (centers[:, axis] - objects[:, axis, None] - sizes[:, axis, None] / 2).abs()
        / (sizes[:, axis, None] / 2).clamp(min=1 / grid_size)
        for axis in (0, 1)
    )
    min_sides = objects.new_tensor(config.slot_min_side_lengths) / grid_size
    max_sides = objects.new_tensor([*config.slot_max_side_lengths, math.inf]) / grid_size
    sides = sizes.prod(dim=1, keepdim=True).sqrt()
    fits_slot = (sides >= min_sides) & (sides < max_sides)
    is_eligible = ((torch.maximum(x, y) < 1)[..., None] & fits_slot[:, None]).flatten(1)
    centrality = (-config.match_distance_decay * (x.square() + y.square()).clamp(max=2)).exp()
    return is_eligible, centrality.repeat_interleave(SLOT_COUNT, dim=1)


def _match_candidates(
    iou: Tensor, is_eligible: Tensor, centrality: Tensor, is_known: Tensor, config: Config
) -> Tensor:
    """Return [K], each candidate's object or -1. An object takes its best-scoring eligible candidates."""
    match_scores = (iou + config.match_iou_offset) * centrality * is_eligible
    top_scores, top_indices = match_scores.topk(min(config.max_positives, iou.shape[1]), dim=1)
    quota = (config.positive_fraction * is_eligible.sum(dim=1, keepdim=True)).clamp(min=config.min_positives)
    is_within_quota = torch.arange(top_scores.shape[1]).to(top_scores) < quota
    top_scores = top_scores * is_within_quota * torch.where(is_known, 1, config.mined_match_weight)[:, None]
    _, target_index = find_best_match(torch.zeros_like(iou).scatter(1, top_indices, top_scores).T)
    return target_index


def assign_candidates(boxes: Tensor, targets: Targets, config: Config) -> CandidateTargets:
    """Return the targets of one image's candidate `boxes` [K, 4]. Each object has several positives."""
    grid_size = math.isqrt(len(boxes) // SLOT_COUNT)
    is_eligible, centrality = _find_eligible_candidates(targets.boxes, grid_size, config)
    iou = compute_overlaps(targets.boxes, boxes).iou  # [G, K]
    target_index = _match_candidates(iou, is_eligible, centrality, targets.known, config)
    is_positive = target_index >= 0
    is_known = F.pad(targets.known, (0, 1))[target_index]  # index -1 reads the padding

    # Large objects have more positives, so each has a lower weight.
    positive_counts = torch.bincount(target_index[is_positive], minlength=len(targets.boxes)).clamp(min=1)
    object_weights = targets.weights * positive_counts**-config.positive_count_exponent
    positive_weight = F.pad(object_weights, (0, 1))[target_index]
    # Background is weighted by the fraction of labelled classes, and by 0 in ignored regions.
    centers = compute_token_centers(grid_size, boxes.device)
    regions = targets.ignore[:, None]
    is_ignored = ((centers > regions[..., :2]) & (centers < regions[..., 2:])).all(-1).any(0)
    image_weight = config.background_weight * (targets.labelled | targets.federated).float().mean()
    background_weight = image_weight * ~is_ignored.repeat_interleave(SLOT_COUNT)

    best_iou, nearest_index = find_best_match(iou.T)
    known_iou, _ = find_best_match(iou[targets.known].T)
    is_near_any = is_eligible.any(dim=0)
    is_near_known = is_eligible[targets.known].any(dim=0)
    return CandidateTargets(
        box=F.pad(targets.boxes, (0, 0, 0, 1))[target_index],
        box_weight=positive_weight,
        iou=best_iou,
        iou_weight=torch.where(is_near_known, 1, is_near_any * F.pad(targets.weights, (0, 1))[nearest_index]),
        foreground=known_iou * (is_known | (is_near_known & (known_iou > config.soft_label_iou))),
        foreground_weight=torch.where(is_known, positive_weight, background_weight),
        objectness=best_iou * (is_positive | (is_near_any & (best_iou > config.soft_label_iou))),
        objectness_weight=torch.where(is_positive, positive_weight, background_weight),
        routed_weight=F.pad((1 - targets.weights) * ~targets.known, (0, 1))[target_index] * background_weight,
        is_known=is_known,
        is_near_known=is_near_known,
    )
