"""Linear probes, which add labels to a frozen head. Shapes are as in `base`, with K probes and D channels."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kindof.heads.hierarchy import compute_log_complement

_INACTIVE_LOGIT = -20.0
_MIN_SCORE = 1e-12
_GATE_SLOPE = 5


class LabelProbes(nn.Module):
    """A softmax over K labels and "none". A box on which "none" has a majority keeps its old scores.

    Where a label is the top class, a second linear layer corrects the quality in the known score. The
    network's is too low for a kind of object that it was not trained on.
    """

    has_head_score: Tensor  # [N], 0 for a node that the frozen head was not trained on, else 1
    label_nodes: Tensor  # [K]
    label_paths: Tensor  # [K, N], 1 for each label's node and its ancestors

    def __init__(
        self, width: int, class_count: int, label_nodes: Sequence[int], ancestor_mask: Tensor
    ) -> None:
        super().__init__()
        self.class_count = class_count
        self.classifier = nn.Linear(width, len(label_nodes))
        self.quality = nn.Linear(width + 2, len(label_nodes))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        nn.init.constant_(self.classifier.bias, _INACTIVE_LOGIT)
        self.register_buffer("has_head_score", torch.ones(len(ancestor_mask)))
        self.register_buffer("label_nodes", torch.tensor(label_nodes), persistent=False)
        self.register_buffer("label_paths", ancestor_mask[self.label_nodes].float(), persistent=False)

    def forward(
        self, features: Tensor, scores: Mapping[str, Tensor], log_scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the log scores [..., N] and the log quality [...].

        Args:
            features: [..., D], the standardized embeddings.
            scores: The network's scores, each [...].
            log_scores: [..., N], the frozen head's.
        """
        features = F.normalize(features, dim=-1)
        nodes = add_probe_scores(
            log_scores.exp() * self.has_head_score, self.classifier(features), self.label_paths
        )
        quality_logit = convert_to_logit(scores["log_quality"])
        corrections = self.quality(
            torch.cat([features, quality_logit[..., None], scores["iou"][..., None]], -1)
        )
        top_scores = nodes[..., : self.class_count].amax(dim=-1, keepdim=True)
        gates = compute_quality_gates(nodes.index_select(-1, self.label_nodes), top_scores)
        correction = (gates * corrections).sum(dim=-1)
        return nodes.clamp(_MIN_SCORE, 1).log(), F.logsigmoid(quality_logit + correction)


def add_probe_scores(head_scores: Tensor, logits: Tensor, label_paths: Tensor) -> Tensor:
    """Combine `head_scores` [..., N] with the probes' `logits` [..., K]. `label_paths` is [K, N]."""
    probabilities = F.pad(logits, (1, 0)).softmax(dim=-1)[..., 1:]
    retained = head_scores * (2 - 2 * probabilities.sum(dim=-1, keepdim=True)).clamp(0, 1)
    return retained + (1 - retained) * (probabilities @ label_paths)


def compute_quality_gates(scores: Tensor, top_scores: Tensor) -> Tensor:
    """Return 1 for `scores` that equal `top_scores`, and 0 below 0.8 of those. Small scores fade to 0."""
    is_top = (1 - _GATE_SLOPE * (1 - scores / top_scores.clamp(min=_MIN_SCORE))).clamp(0, 1)
    return is_top * (_GATE_SLOPE * scores).clamp(max=1)


def convert_to_logit(log_p: Tensor) -> Tensor:
    """Return log(p / (1 - p)) for the log probabilities `log_p`."""
    return log_p - compute_log_complement(log_p)
