"""The TARO head: sparsemax objectness and a hierarchical classifier."""

import torch
from torch import Tensor, nn

from kindof.config import Recipe
from kindof.heads import objectness
from kindof.heads.base import Head, HeadOutput, Layout, QueryTargets, Ranking
from kindof.heads.hierarchy import HierarchicalClassifier, compute_focal_loss, compute_negative_focal_loss
from kindof.networks import Counts, Losses
from kindof.networks.structures import FOCAL_ALPHA


class TaroHead(Head):
    """A hierarchical classifier, and an objectness layer on the embeddings and the network's scores."""

    classifier: HierarchicalClassifier
    last_layer_losses = ("objectness",)

    def __init__(self, layout: Layout, recipe: Recipe) -> None:
        super().__init__(layout, recipe)
        self.config = recipe.taro
        self._routes_mined_boxes = recipe.mining.needs_autoencoder
        is_balanced = recipe.architecture.has_focal_matcher  # the loss must be the one that it minimizes
        self._positive_weight = FOCAL_ALPHA if is_balanced else 1.0
        self._negative_weight = 1 - FOCAL_ALPHA if is_balanced else 1.0
        self._compute_objectness_loss = objectness.LOSS_FUNCTIONS[self.config.objectness]
        self.temperature = self.config.temperature if self.config.objectness == "sparsemax" else 1
        self.objectness = nn.Linear(self.width + layout.priors, 1)
        nn.init.zeros_(self.objectness.weight)
        self.classifier = HierarchicalClassifier(self.width, layout.parents, self.config)

    def classify(self, hidden: Tensor, prior: Tensor) -> HeadOutput:
        logits = self.objectness(torch.cat([hidden, prior], dim=-1)).squeeze(-1)
        return HeadOutput(logits / self.temperature, self.classifier(hidden))

    def losses(self, output: HeadOutput, targets: QueryTargets, counts: Counts) -> Losses:
        class_loss = self._compute_class_loss(output.log_scores, targets)
        is_object = targets.known
        if self.config.relabel:
            group_scores = output.log_scores[..., self.classes :].detach()
            is_object = is_object | objectness.relabel_queries(group_scores, is_object, targets.background)
        weights = torch.where(targets.mined, targets.weights, 0) + is_object
        # The target is normalized per image, which would give a lone mined box of any weight all of it.
        image_weights = weights.sum(dim=1, keepdim=True).clamp(max=1) if self._routes_mined_boxes else 1
        objectness_loss = self._compute_objectness_loss(
            output.objectness, weights, targets.background, image_weights
        )
        # TAPM splits a mined box between the background loss and an open-set loss, by its weight. Both
        # include the negative class loss, so only the open-set margin is added here.
        return {
            "class": class_loss / counts.known,
            "open_set": self.compute_open_set_loss(output, targets) / counts.known,
            "objectness": objectness_loss / counts.occupied,
        }

    def _compute_class_loss(self, log_scores: Tensor, targets: QueryTargets) -> Tensor:
        """Return the summed focal loss of `log_scores` [B, Q, N]."""
        ancestors = self.ancestor_mask[: self.classes]
        classes, groups = log_scores.split([self.classes, ancestors.shape[1] - self.classes], dim=-1)
        # A known query is positive for its class and that class's ancestors, and negative for other nodes.
        known = targets.known
        is_positive = ancestors[targets.classes[known]]
        alpha = torch.where(is_positive, self._positive_weight, self._negative_weight)
        known_loss = (alpha * compute_focal_loss(log_scores[known], is_positive)).sum(dim=1)
        loss = (known_loss * targets.weights[known]).sum()
        # Background and mined queries are negative for the classes that their image labels.
        negative_loss = (compute_negative_focal_loss(classes) * targets.labelled[:, None]).sum(dim=2)
        loss = loss + self._negative_weight * (negative_loss * (targets.background | targets.mined)).sum()
        # Only empty queries are negative for groups, because the others may contain unknown objects.
        if targets.empty.any():
            unlabelled_counts = (~targets.labelled).float() @ ancestors[:, self.classes :].float()
            is_labelled = targets.federated | (unlabelled_counts == 0)  # LVIS never labels a whole group
            is_negative = targets.empty[..., None] & is_labelled[:, None]
            loss = loss + self._negative_weight * (compute_negative_focal_loss(groups) * is_negative).sum()
        return loss

    def rank(self, output: HeadOutput) -> Ranking:
        nodes = output.log_scores.exp()
        support = objectness.compute_support_scores(output.objectness)
        classes, groups = nodes.tensor_split([self.classes], dim=-1)
        return Ranking(nodes, classes.amax(dim=-1) * support, groups.amax(dim=-1) * support)

    @torch.no_grad()
    def add_class_bias(self, offsets: Tensor) -> None:
        self.classifier.output.bias[: len(offsets)] += offsets
