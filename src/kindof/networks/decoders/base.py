"""The interface of a box decoder. Shapes are as in `kindof.networks.structures`."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from kindof.config.decoders import BoxDecoderConfig
from kindof.networks.backbones.features import Features
from kindof.networks.box_ops import compute_overlaps, find_best_match, is_in_regions
from kindof.networks.structures import Assignment, Losses, Proposals, Queries, QueryLayout, TargetList


class BoxDecoder(nn.Module, ABC):
    """Maps backbone features to class-agnostic queries: `forward`, `select_proposals`, `embed_proposals`.

    A subclass is constructed as `cls(backbone_width, recipe)`, and defines its own type of candidates. Only
    `select_proposals` may have data-dependent shapes, because the other two are recorded as CUDA graphs.
    """

    config: BoxDecoderConfig
    layout: QueryLayout  # its scores must include `log_quality`, which ranks boxes, and the logit `iou`

    @abstractmethod
    def forward(self, features: Tensor | Features) -> Any:
        """Return the candidate boxes for `features`."""

    @abstractmethod
    def select_proposals(self, candidates: Any) -> Proposals:
        """Return a fixed number of the best `candidates` for each image."""

    @abstractmethod
    def embed_proposals(self, features: Features, proposals: Proposals) -> Queries:
        """Return `proposals` as queries, with embeddings computed from `features`."""

    @abstractmethod
    def compute_candidate_losses(self, features: Features, /, candidates: Any, targets: TargetList) -> Losses:
        """Return the normalized training losses of `candidates`, which were computed from `features`."""

    @abstractmethod
    def compute_distillation_loss(self, student: Any, teacher: Any, targets: TargetList) -> Tensor:
        """Return the scalar loss of `student` against `teacher`, over candidates ineligible for `targets`."""

    def compute_losses(
        self, features: Tensor | Features, targets: TargetList, teacher: "BoxDecoder | None" = None
    ) -> Losses:
        """Run the decoder on `features` and return its losses. A `teacher` adds the loss `old_boxes`."""
        features = Features.from_packed(features)
        candidates = self(features)
        losses = self.compute_candidate_losses(features, candidates, targets)
        if teacher is not None:
            with torch.no_grad():
                teacher_candidates = teacher(features)
            losses["old_boxes"] = self.compute_distillation_loss(candidates, teacher_candidates, targets)
        return losses

    def assign_targets(self, queries: Queries | Proposals, targets: TargetList) -> Assignment:
        """Match each of `queries` to the target with the highest IoU, to train the head."""
        return assign_by_overlap(queries, targets, self.config)


def assign_by_overlap(
    queries: Queries | Proposals, targets: TargetList, config: BoxDecoderConfig
) -> Assignment:
    """Match each of `queries` to the one of `targets` with the highest IoU, if that exceeds a threshold."""
    target_indices = []
    background_masks = []
    for boxes, image in zip(queries.boxes, targets, strict=True):
        iou, target_index = find_best_match(compute_overlaps(boxes, image.boxes).iou)
        target_indices.append(torch.where(iou > config.positive_iou, target_index, -1))
        background_masks.append((iou < config.background_iou) & ~is_in_regions(boxes, image.ignore))
    background = torch.stack(background_masks) & queries.valid
    empty = background & (queries.scores["log_quality"].exp() < config.empty_quality)
    return Assignment(torch.stack(target_indices).masked_fill(~queries.valid, -1), background, empty)
