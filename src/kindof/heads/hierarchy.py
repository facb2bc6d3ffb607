"""TARO's classifier: one sigmoid for each of N nodes, with each child coupled to its parent."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kindof.config.sections import TaroConfig


class HierarchicalClassifier(nn.Module):
    """Maps [..., width] to log scores [..., N]. `parents` has each node's parent index, or -1 for a root."""

    parents: Tensor

    def __init__(self, width: int, parents: Sequence[int], config: TaroConfig) -> None:
        super().__init__()
        self.couple = config.couple
        self.output = nn.Linear(width, len(parents))
        nn.init.constant_(self.output.bias, config.initial_bias)
        self.strength = nn.Parameter(torch.full((len(parents),), math.log(math.e - 1)))  # alpha starts at 1
        self.register_buffer("parents", torch.tensor(parents), persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        alpha = F.softplus(self.strength) * (1.0 if self.couple else 0.0)
        return apply_hierarchy_aware_activation(self.output(hidden), self.parents, alpha)


def apply_hierarchy_aware_activation(logits: Tensor, parents: Tensor, alpha: Tensor) -> Tensor:
    """Return log(y * y_parent ** `alpha`), where y = sigmoid(`logits`). Roots have no parent factor."""
    log_y = F.logsigmoid(logits)
    return log_y + alpha * (parents >= 0) * log_y.index_select(-1, parents.clamp(min=0))


def compute_log_complement(log_p: Tensor) -> Tensor:
    """Return log(1 - p) for the log probabilities `log_p`."""
    return torch.log(1 + 1e-6 - log_p.exp())


def compute_focal_loss(log_p: Tensor, positive: Tensor) -> Tensor:
    """Return the elementwise focal loss, with gamma 2, of `log_p` against the boolean targets `positive`."""
    log_target = torch.where(positive, log_p, compute_log_complement(log_p))
    return -((1 - log_target.exp()).abs() ** 2.0) * log_target


def compute_negative_focal_loss(log_p: Tensor) -> Tensor:
    """Return `compute_focal_loss` of `log_p` for all-negative targets, in half the operations."""
    p = log_p.exp()
    return -p.square() * torch.log(1 + 1e-6 - p)
