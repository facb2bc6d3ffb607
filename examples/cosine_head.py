"""A custom head: a cosine classifier, where an unknown is an object that is similar to no class.

kindof train DATA --recipe cosine.yaml --out runs/cosine
kindof predict photo.jpg --model runs/cosine --head cosine_head:CosineHead
"""

import torch.nn.functional as F
from torch import Tensor, nn

from kindof import Recipe
from kindof.heads import Head, HeadOutput, Layout, QueryTargets, Ranking
from kindof.networks import Counts, Losses

LOGIT_SCALE = 16
MARGIN = 0.3
BACKGROUND_WEIGHT = 0.1


class CosineHead(Head):
    def __init__(self, layout: Layout, recipe: Recipe) -> None:
        super().__init__(layout, recipe)
        self.objectness = nn.Linear(self.width, 1)
        self.classifier = nn.Linear(self.width, self.classes, bias=False)

    def classify(self, hidden: Tensor, prior: Tensor) -> HeadOutput:
        cosines = F.normalize(hidden, dim=-1) @ F.normalize(self.classifier.get_parameter("weight")).T
        return HeadOutput(self.objectness(hidden)[..., 0], F.logsigmoid(LOGIT_SCALE * (cosines - MARGIN)))

    def losses(self, output: HeadOutput, targets: QueryTargets, counts: Counts) -> Losses:
        is_known = targets.known[..., None]
        one_hot = F.one_hot(targets.classes, self.classes) * is_known
        is_supervised = is_known | (targets.background[..., None] & targets.labelled[:, None])
        class_loss = F.binary_cross_entropy(
            output.log_scores.exp(), one_hot.float(), is_supervised.float(), reduction="sum"
        )
        weights = targets.matched * targets.weights + BACKGROUND_WEIGHT * targets.background
        objectness_loss = F.binary_cross_entropy(
            output.objectness.sigmoid(), targets.matched.float(), weights, reduction="sum"
        )
        return {"class": class_loss / counts.known, "is_object": objectness_loss / counts.known}

    def rank(self, output: HeadOutput) -> Ranking:
        class_scores = output.log_scores.exp()
        objectness = output.objectness.sigmoid()
        top_score = class_scores.amax(dim=-1)
        return Ranking(class_scores, top_score * objectness, (1 - top_score) * objectness)
