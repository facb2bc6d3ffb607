"""Distillation of the previous model in `learn`: soft targets for the head, and pseudo-labels for images."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torchvision.ops import nms

from kindof.config.training import IncrementalConfig
from kindof.heads.hierarchy import compute_log_complement
from kindof.model.module import Model
from kindof.networks import Targets
from kindof.training.inputs import Example, View
from kindof.training.state import Stage, TrainingState, map_with_progress

_LABEL_PRIORITY = 2.0  # above any score, so that no pseudo-label suppresses a labelled box


def compute_distillation_loss(log_scores: Tensor, teacher_scores: Tensor) -> Tensor:
    """Return the elementwise binary cross-entropy of `log_scores` with the soft targets `teacher_scores`."""
    return -(teacher_scores * log_scores + (1 - teacher_scores) * compute_log_complement(log_scores))


@dataclass
class DistillLabels(Stage):
    """Add the previous model's detections to the targets of the stage `student_stage_id`."""

    student_stage_id: str
    id = "distillation"

    def run(self, state: TrainingState) -> None:
        if state.trainer.is_finished(self.student_stage_id):
            return
        assert state.previous
        teacher = state.previous.model.to(state.trainer.device)
        examples = state.data.training_examples

        def label_example(example: Example) -> Targets:
            pixels = state.inputs.load([View.from_example(example)], torch.uint8)
            return _add_pseudo_labels(state.targets[example], teacher, pixels, state.recipe.incremental)

        results = map_with_progress(label_example, examples, "Distilling")
        state.targets |= dict(zip(examples, results, strict=True))


@torch.no_grad()
def _add_pseudo_labels(
    targets: Targets, teacher: Model, pixels: Tensor, config: IncrementalConfig
) -> Targets:
    """Add the confident detections of `teacher` in `pixels` [1, H, W, 3], for classes that are unlabelled."""
    outputs = teacher(pixels).map_arrays(lambda tensor: tensor[0].cpu())
    classes = outputs.nodes[:, : teacher.head.classes].argmax(dim=1)
    scores = outputs.known * ~targets.labelled[classes]
    merged = replace(
        targets,
        boxes=torch.cat([targets.boxes, outputs.boxes.clamp(0, 1)]),
        classes=torch.cat([targets.classes, classes]),
        known=torch.cat([targets.known, scores > 0]),
        weights=torch.cat([targets.weights, scores]),
    )
    # Labelled boxes have the highest priority, and mined boxes the lowest that is kept.
    priorities = torch.cat([torch.where(targets.known, _LABEL_PRIORITY, config.teacher_threshold), scores])
    keep_mask = torch.zeros_like(merged.known)
    keep_mask[nms(merged.boxes, priorities, config.pseudo_label_nms)] = True
    keep_mask &= priorities >= config.teacher_threshold
    return merged.select_objects(keep_mask | (priorities == _LABEL_PRIORITY))
