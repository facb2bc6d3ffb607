"""The last layer, which maps network and head scores to probabilities that are comparable across images."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from kindof.config.sections import CalibratorConfig
from kindof.heads.base import HeadOutput, Ranking
from kindof.heads.hierarchy import compute_log_complement
from kindof.networks import Queries


class Calibrator(nn.Module):
    """Two logistic regressions on named features, which are fitted after training."""

    derived_feature_names: tuple[str, ...] = ("completeness", "head_objectness", "log_side", "class_logit")
    initial_weights: ClassVar[tuple[dict[str, float], dict[str, float]]] = (
        {"head_objectness": 1, "class_logit": 1},
        {"head_objectness": 1},
    )
    few_shot_weights: Tensor  # [C]

    def __init__(self, score_names: Sequence[str], few_shot_weights: list[float], config: CalibratorConfig):
        super().__init__()
        self.config = config
        self.feature_names = (*score_names, *self.derived_feature_names)
        self.class_count = len(few_shot_weights)
        self.register_buffer("few_shot_weights", torch.tensor(few_shot_weights).float(), persistent=False)
        self.known = nn.Linear(len(self.feature_names), 1)
        self.unknown = nn.Linear(len(self.feature_names), 1)
        self.requires_grad_(False)
        self.set_weights(*self.initial_weights)

    def set_weights(self, known: Mapping[str, float], unknown: Mapping[str, float]) -> None:
        """Set both regressions. Keys of `known` and `unknown` are feature names or "bias"; the rest are 0."""
        for layer, weights in ((self.known, known), (self.unknown, unknown)):
            layer.weight.copy_(torch.tensor([weights.get(name, 0) for name in self.feature_names]))
            layer.bias.fill_(weights.get("bias", 0))

    def compute_features(self, queries: Queries, output: HeadOutput) -> dict[str, Tensor]:
        """Return a [B, Q] tensor for each of `feature_names`, from `queries` and the head's `output`."""
        top_log_score = output.log_scores[..., : self.class_count].amax(dim=-1)
        log_side = (queries.boxes[..., 2:] - queries.boxes[..., :2]).clamp(min=1e-3).log().mean(dim=-1)
        completeness = queries.completeness
        return {
            **queries.scores,
            "completeness": torch.zeros_like(top_log_score) if completeness is None else completeness,
            "head_objectness": output.objectness,  # the logit: sparsemax sums to 1 even in an empty image
            "log_side": log_side.clamp(max=math.log(self.config.max_side)),
            "class_logit": top_log_score - compute_log_complement(top_log_score),
        }

    def stack_features(self, features: Mapping[str, Tensor]) -> Tensor:
        """Return `features` as one [..., F] tensor, in the order of `feature_names`."""
        return torch.stack([features[name] for name in self.feature_names], dim=-1)

    def forward(self, queries: Queries, output: HeadOutput) -> Ranking:
        features = self.stack_features(self.compute_features(queries, output))
        known = self.known(features)[..., 0].sigmoid()
        unknown = self.unknown(features)[..., 0].sigmoid()
        # `known` depends on the foreground score, which is unreliable for a few-shot class. Such a class is
        # scored without it, through a steep curve, so that weak boxes do not suppress unknown objects.
        class_score, class_index = output.log_scores[..., : self.class_count].exp().max(dim=-1)
        score = class_score * unknown.sqrt()
        few_shot_score = score**2 / (score**2 + ((1 - score) / self.config.few_shot_odds) ** 2)
        known = known + self.few_shot_weights[class_index] * (few_shot_score - known)
        return Ranking(output.log_scores.exp(), known, unknown)


class JointCalibrator(Calibrator):
    """For a network whose quality already ranks duplicates and parts last, whatever their class.

    The top class score splits a query's quality between that class and "unknown". Unknown objects have no
    labels, so only the bias of their score is fitted. Its weights were chosen on held-out COCO images.
    """

    derived_feature_names = ("head_objectness", "log_side", "known_logit", "unknown_logit")
    initial_weights: ClassVar = (
        {"known_logit": 1},
        {"unknown_logit": 1.2, "log_quality": 0.8, "log_side": 0.5, "bias": 1.2},
    )

    def compute_features(self, queries: Queries, output: HeadOutput) -> dict[str, Tensor]:
        top_log_score = output.log_scores[..., : self.class_count].amax(dim=-1)
        log_quality = queries.scores["log_quality"] if output.log_quality is None else output.log_quality
        log_known = log_quality + top_log_score
        log_unknown = queries.scores["log_quality"] + compute_log_complement(top_log_score)
        return super().compute_features(queries, output) | {
            "known_logit": log_known - compute_log_complement(log_known),
            "unknown_logit": log_unknown - compute_log_complement(log_unknown),
        }

    def forward(self, queries: Queries, output: HeadOutput) -> Ranking:
        features = self.stack_features(self.compute_features(queries, output))
        known = self.known(features)[..., 0].sigmoid()
        return Ranking(output.log_scores.exp(), known, self.unknown(features)[..., 0].sigmoid())
