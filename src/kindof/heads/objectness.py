"""TARO's sparsemax objectness and hierarchy-guided relabelling. Logits, weights and masks are [B, Q]."""

import torch
import torch.nn.functional as F
from entmax import sparsemax
from torch import Tensor

_MASKED_LOGIT = -1e4


def compute_sparsemax_loss(
    logits: Tensor, weights: Tensor, negatives: Tensor, image_weights: Tensor | float = 1
) -> Tensor:
    """Return the sparsemax loss (Martins and Astudillo, 2016), summed over the images with a positive.

    The target q is `weights`, normalized per image, and the gradient is sparsemax(`logits`) - q. Queries with
    weight 0 are excluded unless they are `negatives`. `image_weights` [B, 1] scales each image's loss.
    """
    z, q, has_positive = _mask_logits(logits, weights, negatives)
    p = sparsemax(z.detach(), dim=1)
    return (((p - q) * z + (q.square() - p.square()) / 2) * has_positive * image_weights).sum()


def compute_softmax_loss(
    logits: Tensor, weights: Tensor, negatives: Tensor, image_weights: Tensor | float = 1
) -> Tensor:
    """Return the paper's ablation of `compute_sparsemax_loss`: the KL divergence of softmax(`logits`)."""
    z, q, _ = _mask_logits(logits, weights, negatives)
    return (F.kl_div(z.log_softmax(dim=1), q, reduction="none") * image_weights).sum()


def compute_support_scores(logits: Tensor) -> Tensor:
    """Return 1 for `logits` in the sparsemax's support, and exp(logit - threshold) for the others."""
    threshold = (logits - sparsemax(logits, dim=1)).amax(dim=1, keepdim=True)
    return (logits - threshold).clamp(max=0).exp()


def _mask_logits(logits: Tensor, weights: Tensor, negatives: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the masked logits, the target distribution, and [B, 1] whether an image has a positive."""
    total = weights.sum(dim=1, keepdim=True)
    masked_logits = logits.masked_fill(~(negatives | (weights > 0)), _MASKED_LOGIT)
    return masked_logits, weights / torch.where(total > 0, total, 1), total > 0


def relabel_queries(group_scores: Tensor, matched: Tensor, unmatched: Tensor) -> Tensor:
    """Return a mask of `unmatched` queries whose top `group_scores` exceed the lowest `matched` one's."""
    top_score = group_scores.amax(dim=-1)
    threshold = top_score.masked_fill(~matched, float("inf")).amin(dim=1, keepdim=True)
    return unmatched & (top_score > threshold)


LOSS_FUNCTIONS = {"sparsemax": compute_sparsemax_loss, "softmax": compute_softmax_loss}
