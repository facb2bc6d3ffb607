"""From proposals to training targets: box selection, self-training and soft labels."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import nms

from kindof.config.mining import MiningConfig
from kindof.mining.sources import ProposalSource, ScoredBoxes
from kindof.mining.structures import MinedBoxes, MiningImage
from kindof.networks import Targets
from kindof.networks.box_ops import compute_overlaps, find_best_match
from kindof.system.distributed import map_distributed
from kindof.system.progress import track_progress


def select_boxes(images: list[MiningImage], source: ProposalSource, config: MiningConfig) -> MinedBoxes:
    """Return each image's known boxes, and its best `config.per_image` proposals from `source`."""
    support = compute_class_support([image.targets for image in images], config)
    selected = map_distributed(
        lambda image: filter_proposals(source(image), image.targets, support, config), images
    )
    parts = []
    for index, (boxes, confidence) in enumerate(track_progress(selected, "Mining", len(images))):
        known_count = len(images[index].targets.boxes)
        boxes = torch.cat([images[index].targets.boxes, boxes])
        rows = torch.arange(len(boxes))
        confidence = F.pad(confidence, (known_count, 0), value=1)
        parts.append((torch.full_like(rows, index), boxes, rows < known_count, confidence))
    columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    return MinedBoxes(*columns, *(torch.full((len(columns[0]),), torch.nan) for _ in range(4)))


def filter_proposals(
    proposals: ScoredBoxes, targets: Targets, support: Tensor, config: MiningConfig
) -> tuple[Tensor, Tensor]:
    """Return (boxes, confidences) of the best `proposals` that do not duplicate or nest with `targets`."""
    boxes, scores, confidence = (column.cpu() for column in proposals)
    max_iou, _ = find_best_match(compute_overlaps(boxes, torch.cat([targets.boxes, targets.ignore])).iou)
    enclosed_fraction, _ = find_best_match(compute_overlaps(targets.boxes, boxes).containment.T)
    crowd_fraction, _ = find_best_match(compute_overlaps(boxes, targets.ignore).containment)
    is_inside = compute_overlaps(boxes, targets.boxes).containment > config.containment_threshold
    part_penalty, _ = find_best_match(is_inside * (1 - support[targets.classes]))
    is_rejected = enclosed_fraction > config.max_enclosed_fraction
    is_rejected |= crowd_fraction > config.containment_threshold
    weights = (1 - part_penalty) * ((max_iou <= config.max_iou) & ~is_rejected)
    keep_indices = nms(boxes, scores * weights, config.max_iou)[: config.per_image]
    keep_indices = keep_indices[(scores * weights * confidence)[keep_indices] > 0]
    return boxes[keep_indices], (confidence * weights)[keep_indices]


def compute_class_support(targets: Sequence[Targets], config: MiningConfig) -> Tensor:
    """Return [C], from 0 to 1: how likely a box inside an object of each class is a separate object.

    It follows how often the class contains labelled objects of other classes: often a table, rarely a dog.
    """
    container_counts, object_counts = torch.zeros(2, len(targets[0].labelled))
    for image in targets:
        is_inside = compute_overlaps(image.boxes, image.boxes).containment > config.containment_threshold
        is_inside &= image.classes[:, None] != image.classes
        container_counts.index_add_(0, image.classes, is_inside.any(dim=0).float())
        object_counts += torch.bincount(image.classes, minlength=len(object_counts))
    return (container_counts / object_counts.clamp(min=1) / config.container_fraction).clamp(max=1).square()


def add_self_training_boxes(
    previous: MinedBoxes, images: list[MiningImage], source: ProposalSource, config: MiningConfig
) -> MinedBoxes:
    """Extend `previous` with the most confident boxes from `source` that overlap none of its own."""
    rows_by_image = dict(zip(images, previous.split_by_image(len(images)), strict=True))

    def propose_new_boxes(image: MiningImage) -> ScoredBoxes:
        boxes, scores, confidence = (column.cpu() for column in source(image))
        max_iou, _ = find_best_match(compute_overlaps(boxes, previous.boxes[rows_by_image[image]]).iou)
        return ScoredBoxes(boxes, scores * (max_iou <= config.max_iou), confidence)

    config = config.model_copy(update={"per_image": config.self_training_per_image})
    added = select_boxes(images, propose_new_boxes, config)
    added = added.select_rows(~added.known)
    keep_count = round(config.self_training_fraction * len(added.boxes))
    added = added.select_rows(added.confidence.topk(keep_count).indices)
    merged = previous.concatenate(added, image_offset=0)
    return merged.select_rows(merged.image_index.argsort(stable=True))


def compute_soft_labels(mined: MinedBoxes, config: MiningConfig) -> Tensor:
    """Return [N]: the column that `config.soft_labels` names, times 1 - alignment if `config.gate`."""
    soft_labels = {
        "none": torch.ones_like(mined.tail),
        "error": mined.error,
        "tail": mined.tail,
        "knownness": mined.knownness**config.tapm.knownness_power,
    }[config.soft_labels]
    return soft_labels * (1 - mined.alignment) if config.gate else soft_labels


def build_targets(mined: MinedBoxes, images: list[MiningImage], config: MiningConfig) -> list[Targets]:
    """Return each image's targets, extended with its `mined` boxes as weighted unknown objects."""
    known = mined.known
    unknown_weights = mined.confidence * compute_soft_labels(mined, config)
    known_weights = torch.ones_like(unknown_weights)
    if config.soft_labels == "tail":  # TAPM also weights known boxes by s, and proposals by 1 - s
        unknown_weights = unknown_weights * (1 - mined.knownness)
        known_weights = mined.knownness / mined.knownness[known].mean()
    if config.needs_autoencoder and (~known).any():  # soft labels rank the boxes; their scale is arbitrary
        unknown_weights = unknown_weights / unknown_weights[~known].max().clamp(min=1e-9)
    weights = torch.where(known, known_weights.nan_to_num(1), unknown_weights.nan_to_num(0))
    targets = []
    for image, rows in zip(images, mined.split_by_image(len(images)), strict=True):
        rows = rows[known[rows] | (weights[rows] >= config.min_weight)]
        classes = F.pad(image.targets.classes, (0, len(rows) - len(image.targets.classes)))
        columns = {"boxes": mined.boxes[rows], "known": known[rows], "weights": weights[rows]}
        targets.append(replace(image.targets, classes=classes, **columns))
    return targets
