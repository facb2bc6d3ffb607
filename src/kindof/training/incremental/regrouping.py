"""Adapting a frozen head to another taxonomy, since a node's score depends on its parent's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kindof.heads import Head
from kindof.heads.hierarchy import HierarchicalClassifier, apply_hierarchy_aware_activation
from kindof.training.incremental.probe_fitting import minimize_loss
from kindof.training.stages.distill import compute_distillation_loss


@torch.no_grad()
def refit_moved_nodes(
    head: Head, previous: Head, sources: Tensor, embeddings: Tensor, step_count: int
) -> None:
    """Refit the last layer of `head` to the scores of `previous`, if any node has another parent.

    Args:
        sources: [N], each node's index in `previous`, or -1.
        embeddings: [n, D], of the queries on which the scores are matched.
    """
    classifier = head.classifier
    teacher = previous.classifier
    assert head.probes is not None
    assert isinstance(classifier, HierarchicalClassifier)
    assert isinstance(teacher, HierarchicalClassifier)
    parents = classifier.parents
    is_old = head.probes.has_head_score > 0
    has_parent = parents >= 0
    is_moved = torch.where(has_parent, sources[parents], -1) != teacher.parents[sources]
    if not ((is_moved | (has_parent & ~is_old[parents])) & is_old).any():
        return
    hidden = head.trunk((embeddings - head.mean) / head.deviation)
    scores = teacher(hidden).exp()[:, sources] * is_old
    class_paths = head.ancestor_mask[: head.classes].float()
    targets = scores.maximum(scores[:, : head.classes] @ class_paths).clamp(max=1)
    is_fitted = is_old | (is_old[: head.classes].float() @ class_paths > 0)
    logits = classifier.output(hidden)
    alpha = F.softplus(classifier.strength) * classifier.couple

    def compute_loss(changes: Tensor, rows: slice) -> Tensor:
        log_scores = apply_hierarchy_aware_activation(logits[rows] + changes, parents, alpha)
        return (compute_distillation_loss(log_scores, targets[rows]) * is_fitted).sum()

    inputs = F.pad(hidden, (0, 1), value=1)
    changes = minimize_loss(compute_loss, inputs, torch.ones(inputs.shape[1]), len(sources), step_count)
    classifier.output.weight.add_(changes[:, :-1])
    classifier.output.bias.add_(changes[:, -1])
    head.probes.has_head_score.copy_(is_fitted)
