"""Tuning a network's proposals in `learn`, for the labels that probes alone cannot detect."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kindof.networks import Losses, Targets
from kindof.networks.box_ops import compute_iou
from kindof.networks.transformer.losses import compute_candidate_losses, compute_weighted_mean
from kindof.networks.transformer.matching import PaddedTargets
from kindof.training.incremental.query_rows import QueryRows
from kindof.training.inputs import View
from kindof.training.optimizers import build_cached_plan, count_steps
from kindof.training.stages.prepare import CacheFeatures
from kindof.training.state import TrainingState


def list_labels_to_tune(state: TrainingState, views: Sequence[View], rows: QueryRows) -> list[int]:
    """Return the classes in `views` of which too few objects, apart from tiny ones, have a query in `rows`.

    A strict model's probes do not correct the network's scores. So its query counts only with a sufficient
    unknown score, and a class is also returned if its known score depends on the foreground score.
    """
    config = state.recipe.transformer.probes
    incremental = state.recipe.incremental
    object_counts = Counter[int]()
    for view in views:
        targets = state.targets[view.tiles[0].example]
        sides = (targets.boxes[:, 2:] - targets.boxes[:, :2]).prod(dim=1).sqrt() * state.inputs.size
        object_counts.update(dict.fromkeys(targets.classes.tolist(), 0))
        object_counts.update(targets.classes[sides >= config.min_side_length].tolist())
    is_strict = not state.recipe.has_query_decoder
    min_score = incremental.min_unknown_score if is_strict else 0
    hit_counts = Counter(rows.labels[rows.is_best & (rows.unknown_scores >= min_score)].tolist())
    labels = []
    for label, few_shot_weight in enumerate(state.spec.few_shot_weights):
        is_missed = hit_counts[label] < max(config.min_proposal_recall * object_counts[label], 1)
        uses_foreground = is_strict and few_shot_weight < incremental.min_frozen_few_shot_weight
        if label in object_counts and (is_missed or uses_foreground):
            labels.append(label)
    return labels


def tune_proposals(state: TrainingState, views: Sequence[View], labels: Sequence[int]) -> None:
    """Train the network to propose the objects of `labels`, and distill the previous network elsewhere."""
    if state.recipe.has_query_decoder:
        _tune_dense_head(state, views, torch.tensor(labels))
    else:
        CacheFeatures().run(state)  # the box decoder also trains on mosaics
        _tune_box_decoder(state, state.views)


def _tune_box_decoder(state: TrainingState, views: Sequence[View]) -> None:
    """Train a strict model's box decoder on the boxes of all classes in `views`."""
    assert state.previous
    recipe = state.recipe
    config = recipe.incremental
    class_count = len(state.spec.classes)
    decoder = state.model.decoder_network.box_decoder
    teacher = state.previous.model.to(state.trainer.device).decoder_network.box_decoder

    def compute_losses(indices: Sequence[int]) -> Losses:
        features, targets = state.load_batch([views[index] for index in indices], with_colors=False)
        targets = [_select_positives(image_targets, class_count) for image_targets in targets]
        # Evaluation mode disables appearance dropout, so that student and teacher have equal inputs.
        return decoder.eval().compute_losses(features, targets, teacher)

    step_count = count_steps(len(views), recipe.box_epoch_count, recipe.batch, config.min_box_steps)
    learning_rate = config.box_lr_multiplier * recipe.learning_rate
    plan = build_cached_plan(decoder, recipe, len(views), step_count, learning_rate)
    state.trainer.fit_module("box head", decoder, compute_losses, plan)


def _select_positives(targets: Targets, class_count: int) -> Targets:
    """Return `targets` with only the boxes of the first `class_count` classes, and with no negatives."""
    return replace(
        targets.select_objects(targets.classes < class_count),
        labelled=torch.zeros_like(targets.labelled),
        federated=torch.zeros_like(targets.federated),
    )


def _tune_dense_head(state: TrainingState, views: Sequence[View], labels: Tensor) -> None:
    """Train the dense head's output layers to propose objects of `labels`, and elsewhere to stay the same."""
    assert state.previous
    recipe = state.recipe
    config = recipe.transformer
    dense = state.model.query_network.dense
    teacher = state.previous.model.query_network.dense.to(state.trainer.device)
    module = torch.nn.ModuleList([dense.fine_head, dense.coarse_head])
    labels = labels.to(state.trainer.device)

    def compute_losses(indices: Sequence[int]) -> Losses:
        features, image_targets = state.load_batch([views[index] for index in indices])
        whole_image = torch.tensor([[-1.0, -1, 2, 2]], device=features.device)  # so nothing is background
        selected = [image.select_objects(torch.isin(image.classes, labels)) for image in image_targets]
        targets = PaddedTargets.from_targets([replace(image, ignore=whole_image) for image in selected])
        candidates = dense(features)
        losses, matches = compute_candidate_losses(candidates, targets, config.losses)
        with torch.no_grad():
            expected = teacher(features)
        iou = compute_iou(candidates.boxes.detach()[:, :, None], targets.boxes[:, None]).amax(dim=2)
        is_other = iou < config.positive_iou
        scores = expected.logits.sigmoid()
        score_loss = F.binary_cross_entropy_with_logits(candidates.logits, scores, reduction="none")
        drift = 1 - compute_iou(candidates.boxes, expected.boxes)
        return losses | {
            "old_classes": (score_loss * is_other).sum() / matches.is_positive.sum().clamp(min=1),
            "old_boxes": compute_weighted_mean(drift, is_other * scores.square()),
        }

    dense.requires_grad_(False)
    module.requires_grad_()
    step_count = count_steps(
        len(views), recipe.box_epoch_count, recipe.batch, config.probes.min_proposal_steps
    )
    learning_rate = config.probes.proposal_learning_rate
    plan = build_cached_plan(module, recipe, len(views), step_count, learning_rate, use_muon=False)
    state.trainer.fit_module("proposals", module, compute_losses, plan)
