"""PROB's head: Gaussian objectness, and a sigmoid for each class and for unknown."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kindof.config import Recipe
from kindof.heads.base import Head, HeadOutput, Layout, QueryTargets, Ranking
from kindof.heads.hierarchy import compute_focal_loss
from kindof.networks import Counts, Losses
from kindof.networks.structures import FOCAL_ALPHA

# Both are part of PROB's published definition.
_INITIAL_SCORE = 0.01
_MIN_SQUARED_DISTANCE = -math.log(0.9)  # per dimension


class ProbHead(Head):
    """A sigmoid head whose objectness is the negative squared Mahalanobis distance divided by `width`."""

    def __init__(self, layout: Layout, recipe: Recipe) -> None:
        super().__init__(layout, recipe)
        self.config = recipe.prob
        self.gaussian = nn.BatchNorm1d(self.width, affine=False)
        self.classifier = nn.Linear(self.width, self.classes)
        self.unknown = nn.Linear(self.width, 1)
        for layer in (self.classifier, self.unknown):
            nn.init.constant_(layer.get_parameter("bias"), math.log(_INITIAL_SCORE / (1 - _INITIAL_SCORE)))

    def classify(self, hidden: Tensor, prior: Tensor) -> HeadOutput:
        distance = self.gaussian(hidden.flatten(0, 1)).square().mean(dim=1).view(hidden.shape[:2])
        log_scores = F.logsigmoid(self.classifier(hidden))
        return HeadOutput(-distance, log_scores, log_unknown=F.logsigmoid(self.unknown(hidden))[..., 0])

    def losses(self, output: HeadOutput, targets: QueryTargets, counts: Counts) -> Losses:
        assert output.log_unknown is not None
        is_positive = F.one_hot(targets.classes, self.classes).bool() & targets.known[..., None]
        is_negative = (targets.background | targets.mined)[..., None] & targets.labelled[:, None]
        is_supervised = targets.known[..., None] | is_negative
        class_loss = (_compute_balanced_focal_loss(output.log_scores, is_positive) * is_supervised).sum(dim=2)
        unknown_loss = _compute_balanced_focal_loss(output.log_unknown, ~targets.known)
        unknown_loss = self.config.unknown_weight * unknown_loss * (targets.matched | targets.background)
        query_loss = (class_loss + unknown_loss) * torch.where(targets.known, targets.weights, 1)
        distance = self.width * (-output.objectness).clamp(min=_MIN_SQUARED_DISTANCE)
        return {
            "class": query_loss.sum() / counts.known,
            "distance": (distance * targets.matched * targets.weights).sum() / counts.known,
        }

    def rank(self, output: HeadOutput) -> Ranking:
        assert output.log_unknown is not None
        log_objectness = self.config.temperature * output.objectness
        classes = (output.log_scores + log_objectness[..., None]).exp()
        return Ranking(classes, classes.amax(dim=-1), (output.log_unknown + log_objectness).exp())


def _compute_balanced_focal_loss(log_p: Tensor, positive: Tensor) -> Tensor:
    return torch.where(positive, FOCAL_ALPHA, 1 - FOCAL_ALPHA) * compute_focal_loss(log_p, positive)
