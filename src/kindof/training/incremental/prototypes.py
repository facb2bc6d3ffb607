"""A probe's starting point, from a label's examples and its text embedding.

Features are whitened, so the mean of a label's examples is its linear discriminant.
Shapes: n rows, D channels.
"""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kindof.config.transformer import ProbeConfig

_DEVIATION_PER_MAD = 1.4826  # of a Gaussian
_EPSILON = 1e-6


class Whitening(NamedTuple):
    """An affine map that decorrelates features."""

    mean: Tensor  # [D]
    matrix: Tensor  # [D, D]

    @classmethod
    def fit(cls, features: Tensor, weights: Tensor, shrinkage: float) -> Self:
        """Fit to `features` [n, D]. `shrinkage` times the mean variance is added to every variance."""
        weights = (weights / weights.sum())[:, None]
        mean = (features * weights).sum(dim=0)
        scaled = (features - mean) * weights.sqrt()
        variances, axes = torch.linalg.eigh((scaled.T @ scaled).double())
        scales = (variances + shrinkage * variances.mean() + _EPSILON**2).rsqrt()
        return cls(mean, ((axes * scales) @ axes.T).float())

    def apply(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.matrix

    def fold_into(self, weights: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
        """Convert a layer on whitened features, with `weights` [K, D], to the same layer on raw features."""
        raw_weights = weights @ self.matrix
        return raw_weights, biases - raw_weights @ self.mean


class Discriminant(NamedTuple):
    """A linear score of whitened features, in standard deviations from the median of the background."""

    weight: Tensor  # [D]
    bias: Tensor
    separation: Tensor  # the expected score of an object of the label that is not among the examples

    @classmethod
    def standardize(cls, weight: Tensor, expected_product: Tensor, background: Tensor) -> Self:
        """Rescale `weight`, whose product with an unseen object is `expected_product`, on `background`."""
        products = background @ weight
        median = products.median()
        deviation = _DEVIATION_PER_MAD * (products - median).abs().median() + _EPSILON
        return cls(weight / deviation, -median / deviation, (expected_product - median) / deviation)

    def score_rows(self, features: Tensor) -> Tensor:
        return features @ self.weight + self.bias


def estimate_unseen_product(examples: Tensor, image_indices: Tensor, config: ProbeConfig) -> Tensor:
    """Return the expected product of the mean of `examples` [n, D] with an example from another image.

    It is the mean product of distinct examples, which a prior replaces if there are few pairs.
    """
    count = len(examples)
    image_ids = image_indices.unique(return_inverse=True)[1]
    image_sums = torch.zeros_like(examples).index_add(0, image_ids, examples)
    self_products = examples.square().sum()
    same_image = image_sums.square().sum() - self_products
    other_images = examples.sum(dim=0).square().sum() - self_products - same_image
    prior = config.prior_pairs * config.prior_correlation * self_products / count
    pair_count = count * (count - 1) + config.prior_pairs
    return (other_images + config.same_image_correlation * same_image + prior) / pair_count


def fit_discriminant(
    examples: Tensor,
    image_indices: Tensor,
    background: Tensor,
    text_scores: Tensor | None,
    config: ProbeConfig,
) -> Discriminant:
    """Return the discriminant of `examples` [n, D], one per object, against `background` [m, D].

    `text_scores` [m] say how well the label's name describes each row of `background`. The name counts as
    `config.text_examples` examples, but only as far as it also describes the labelled ones.
    """
    mean = examples.mean(dim=0)
    result = Discriminant.standardize(
        mean, estimate_unseen_product(examples, image_indices, config), background
    )
    if text_scores is None:
        return result
    excess = F.relu(text_scores - text_scores.median())
    weight = (excess - excess.mean()) @ background
    text = Discriminant.standardize(weight, mean @ weight, background)
    text_count = config.text_examples * (text.separation / config.min_separation).clamp(0, 1).square()
    fraction = text_count / (text_count + len(examples))
    expected_product = torch.lerp(result.separation - result.bias, text.separation - text.bias, fraction)
    return Discriminant.standardize(result.weight.lerp(text.weight, fraction), expected_product, background)
