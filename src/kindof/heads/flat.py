"""TAPM's head: one softmax over the classes, unknown and background."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kindof.config import Recipe
from kindof.heads.base import Head, HeadOutput, Layout, QueryTargets, Ranking
from kindof.networks import Counts, Losses


class FlatHead(Head):
    """A softmax head over the classes, unknown and background. Objectness is -log p(background)."""

    def __init__(self, layout: Layout, recipe: Recipe) -> None:
        super().__init__(layout, recipe)
        self.config = recipe.flat
        self.classifier = nn.Linear(self.width, self.classes)
        self.unknown = nn.Linear(self.width, 2)  # unknown and background
        for layer in (self.classifier, self.unknown):
            nn.init.normal_(layer.get_parameter("weight"), std=0.01)
            nn.init.zeros_(layer.get_parameter("bias"))

    def classify(self, hidden: Tensor, prior: Tensor) -> HeadOutput:
        log_p = torch.cat([self.classifier(hidden), self.unknown(hidden)], dim=-1).log_softmax(dim=-1)
        return HeadOutput(objectness=-log_p[..., -1], log_scores=log_p[..., :-2], log_unknown=log_p[..., -2])

    def losses(self, output: HeadOutput, targets: QueryTargets, counts: Counts) -> Losses:
        """Return the cross-entropy, averaged over each image's queries, and the open-set loss."""
        assert output.log_unknown is not None
        log_unknown = output.log_unknown
        log_background = -output.objectness
        if not targets.labelled.all():  # an unlabelled query may be of a class that its image does not label
            log_unlabelled = output.log_scores.masked_fill(targets.labelled[:, None], -1e4).logsumexp(dim=2)
            log_unknown = log_unknown.logaddexp(log_unlabelled)
            log_background = log_background.logaddexp(log_unlabelled)
        log_class = output.log_scores.gather(2, targets.classes[..., None])[..., 0]
        # TAPM's routing: a mined box of weight s is unknown by s, and background by 1 - s.
        unknown_weights = targets.weights * targets.mined
        log_other = unknown_weights * log_unknown + (1 - unknown_weights) * log_background
        log_target = torch.where(targets.known, targets.weights * log_class, log_other)
        query_weights = F.normalize((targets.matched | targets.background).float(), p=1, dim=1)
        query_count = counts.images * query_weights.shape[1]
        return {
            "class": -(log_target * query_weights).sum() / counts.images,
            "open_set": self.compute_open_set_loss(output, targets) / query_count,
        }

    def rank(self, output: HeadOutput) -> Ranking:
        assert output.log_unknown is not None
        probability = output.log_unknown.exp()
        unknown = self.config.unknown_gain * probability
        classes = output.log_scores.exp() * (unknown <= self.config.veto)[..., None]
        upper_bound = 0.9 + 0.1 * probability  # keeps scores below 1 without changing their order
        return Ranking(classes, classes.amax(dim=-1), unknown.minimum(upper_bound))
