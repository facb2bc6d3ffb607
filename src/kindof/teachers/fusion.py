"""Soft weights for the teachers' boxes.

SAM finds other objects than the detector does, and ranks them badly. A logistic regression on class-agnostic
cues learns from the labelled boxes what a whole object is, and is then combined with the detector's score.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kindof.config.teachers import FusionConfig
from kindof.networks import Targets
from kindof.networks.box_ops import compute_area, compute_overlaps, find_best_match
from kindof.teachers.structures import TeacherBoxes
from kindof.teachers.vocabulary import Vocabulary

_BORDER_MARGIN = 0.01
_MIN_AREA = 1e-6
_MIN_BIN_AREA = 1e-3  # smaller boxes share one size bin
_PROBABILITY_OFFSET = 0.02  # this and the next bound a logarithm
_DETECTOR_SCORE_OFFSET = 0.03
_UNLABELLED_DISCOUNT = 0.5  # above this, a box is not a labelled object or a part of one


def fuse_boxes(
    images: Sequence[TeacherBoxes],
    labels: Sequence[Targets],
    vocabulary: Vocabulary | None,
    config: FusionConfig,
) -> list[Tensor]:
    """Return, for each of `images`, the weights [K] of its boxes as unlabelled objects.

    Args:
        images: The teachers' boxes in at least one image.
        labels: Each image's labelled boxes.
        vocabulary: The text embeddings, or None if the boxes have no embeddings.
        config: The fusion's settings.
    """
    cues = [compute_cues(image, vocabulary, config) for image in images]
    fitted = [index for index, image in enumerate(labels) if len(image.boxes)][: config.max_fit_images]
    coefficients = torch.zeros(cues[0].shape[1])
    if fitted:
        ious = [
            compute_overlaps(images[index].boxes, labels[index].boxes).iou.amax(dim=1) for index in fitted
        ]
        boxes = torch.cat([images[index].boxes for index in fitted])
        coefficients = fit_coefficients(torch.cat([cues[i] for i in fitted]), boxes, torch.cat(ious), config)
    logits = []
    for image, image_cues in zip(images, cues, strict=True):
        detector_term = config.detector_weight * (image.detector_score + _DETECTOR_SCORE_OFFSET).log()
        size_term = config.size_weight * compute_area(image.boxes).clamp(min=_MIN_AREA).log() / 2
        logits.append(config.cue_weight * image_cues @ coefficients + detector_term + size_term)
    return calibrate_weights([image.boxes for image in images], logits, labels, config)


def compute_cues(image: TeacherBoxes, vocabulary: Vocabulary | None, config: FusionConfig) -> Tensor:
    """Return the regression's inputs [K, F], each scaled to vary by about 1."""
    cues = [5 * image.mask_iou, 5 * image.stability, image.fill, 10 * (image.fill - 0.9).clamp(min=0)]
    border_count = ((image.boxes < _BORDER_MARGIN) | (image.boxes > 1 - _BORDER_MARGIN)).sum(dim=1)
    cues += [image.level == 0, image.is_detector_only, border_count == 1, border_count > 1]
    thing = torch.full_like(image.fill, 0.5)
    if vocabulary:
        thing, stuff, thing_cosine = vocabulary.score_kinds(image.embeddings)
        cues += [(thing + _PROBABILITY_OFFSET).log(), (stuff + _PROBABILITY_OFFSET).log()]
        cues.append(30 * (thing_cosine - 0.1))

    # A box inside a good box is often its part, and a box around one is often a group.
    quality = thing * image.mask_iou * image.stability
    is_inside = compute_overlaps(image.boxes, image.boxes).containment > config.containment_threshold
    is_inside.fill_diagonal_(False)
    side_ratio = is_inside * _compute_side_ratios(image.boxes, image.boxes).clamp(max=1)
    for relation in (is_inside, side_ratio, side_ratio.T):
        cues.append(find_best_match(relation * quality)[0])
    return torch.stack([cue.float() for cue in cues], dim=1)


def fit_coefficients(cues: Tensor, boxes: Tensor, label_iou: Tensor, config: FusionConfig) -> Tensor:
    """Return [F], a logistic regression from `cues` to being labelled; 0 without positives or negatives.

    Each box size has the same ratio of negatives, so that the labelled classes' sizes are not learned.
    """
    from sklearn.linear_model import LogisticRegression

    is_usable = (label_iou > config.positive_iou) | (label_iou < config.negative_iou)
    is_positive = label_iou[is_usable] > config.positive_iou
    if is_positive.all() or not is_positive.any():
        return torch.zeros(cues.shape[1])
    size_bins = (compute_area(boxes[is_usable]).clamp(min=_MIN_BIN_AREA).log2() / 2).floor()
    weights = torch.ones_like(size_bins)
    for size_bin in size_bins.unique():
        positives = (size_bins == size_bin) & is_positive
        negatives = (size_bins == size_bin) & ~is_positive
        weights[negatives] = config.negative_ratio * (positives.sum() + 1) / (negatives.sum() + 1)
    regression = LogisticRegression(max_iter=500)
    regression.fit(cues[is_usable].numpy(), is_positive.numpy(), weights.numpy())
    return torch.from_numpy(regression.coef_[0]).float()


def calibrate_weights(
    boxes: Sequence[Tensor], logits: Sequence[Tensor], labels: Sequence[Targets], config: FusionConfig
) -> list[Tensor]:
    """Convert each image's `logits` [K], of any scale and offset, to weights discounted by its `labels`."""
    labelled_boxes = (torch.cat([image.boxes, image.ignore]) for image in labels)
    discounts = torch.cat(
        [compute_discount(*pair, config) for pair in zip(boxes, labelled_boxes, strict=True)]
    )
    all_logits = torch.cat(list(logits))
    ranked = all_logits[discounts > _UNLABELLED_DISCOUNT].sort(descending=True).values
    if len(ranked) < 2:
        return [torch.zeros_like(image) for image in logits]
    midpoint = ranked[min(int(config.boxes_per_image * len(logits)), len(ranked) - 1)]
    scaled_logits = (all_logits - midpoint) * config.logit_deviation / ranked.std().clamp(min=1e-6)
    weights = config.max_weight * scaled_logits.sigmoid() * discounts
    return list(weights.split([len(image) for image in logits]))


def compute_discount(boxes: Tensor, labelled_boxes: Tensor, config: FusionConfig) -> Tensor:
    """Return [K] multipliers: 0 for a box on one of `labelled_boxes`, and below 1 for a large part of one."""
    iou, containment = compute_overlaps(boxes, labelled_boxes)
    is_inside = containment > config.containment_threshold
    side_ratio, _ = find_best_match(is_inside * _compute_side_ratios(boxes, labelled_boxes))
    part_score = (config.part_slope * side_ratio - config.part_offset).clamp(0, 1)
    return (1 - config.part_discount * part_score) * (find_best_match(iou)[0] < config.label_iou)


def _compute_side_ratios(boxes: Tensor, other_boxes: Tensor) -> Tensor:
    areas = compute_area(boxes).clamp(min=_MIN_AREA)
    return (areas[:, None] / compute_area(other_boxes).clamp(min=_MIN_AREA)).sqrt()
