"""Densities of reconstruction errors: selection among three families, and a spliced Pareto tail."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from scipy import stats
from scipy.optimize import minimize_scalar
from sklearn.mixture import GaussianMixture

from kindof.config.mining import TapmConfig
from kindof.portable.box_ops import Floats

_MIN_DENSITY = 1e-12  # keeps the log-likelihood of an outlier finite
_MIN_DEVIATION = 1e-3  # errors are of standardized features, and so are near 1


class Density(Protocol):
    def pdf(self, x: Floats, /) -> Floats: ...
    def cdf(self, x: Floats, /) -> Floats: ...


@dataclass(frozen=True)
class Mixture:
    """A Gaussian mixture. It also represents a kernel density estimate, with one component per kernel."""

    weights: Floats
    means: Floats
    deviations: Floats

    def pdf(self, x: Floats) -> Floats:
        return stats.norm.pdf(x[:, None], self.means, self.deviations) @ self.weights

    def cdf(self, x: Floats) -> Floats:
        return stats.norm.cdf(x[:, None], self.means, self.deviations) @ self.weights


def fit_kde(errors: Floats, max_kernels: int) -> Density:
    """Fit a KDE with Scott's bandwidth, on at most `max_kernels` evenly spaced quantiles of `errors`."""
    count = min(len(errors), max_kernels)
    centers = np.quantile(errors, (np.arange(count) + 0.5) / count, method="inverted_cdf")
    bandwidth = max(errors.std() * len(errors) ** -0.2, _MIN_DEVIATION)
    return Mixture(np.full(count, 1 / count), centers, np.full(count, bandwidth))


def fit_gmm(errors: Floats) -> Density:
    fit = GaussianMixture(2, reg_covar=_MIN_DEVIATION**2, random_state=0).fit(errors[:, None])
    return Mixture(fit.weights_, fit.means_.ravel(), np.sqrt(fit.covariances_.ravel()))


def fit_exponentiated_weibull(errors: Floats) -> Density:
    positive = errors.clip(min=_MIN_DENSITY)
    return stats.exponweib(*stats.exponweib.fit(positive, 1, 2, floc=0, scale=positive.mean()))


def fit_best_density(errors: Floats, config: TapmConfig) -> Density:
    """Return a density of `errors`, from the family with the highest likelihood on a held-out quarter."""
    if len(np.unique(errors)) < config.min_distinct_errors or errors.std() < _MIN_DEVIATION:
        return fit_kde(errors, config.max_kernels)
    validation, training = np.split(np.random.default_rng(0).permutation(errors), [len(errors) // 4])
    fit_kernels = partial(fit_kde, max_kernels=config.max_kernels)
    families: list[Callable[[Floats], Density]] = [fit_kernels, fit_gmm, fit_exponentiated_weibull]
    with warnings.catch_warnings(action="ignore"):  # a failed fit has a low likelihood
        return max(families, key=lambda fit: _compute_log_likelihood(fit(training).pdf(validation)))(errors)


@dataclass(frozen=True)
class SplicedDensity:
    """`bulk` up to `threshold`, and then a generalised Pareto tail.

    The tail has the bulk's `mass` above `threshold`, so the density integrates to 1, and its scale makes the
    density continuous. Only its shape parameter is fitted.
    """

    bulk: Density
    threshold: float
    mass: float
    tail: Density

    def pdf(self, x: Floats) -> Floats:
        return np.where(x <= self.threshold, self.bulk.pdf(x), self.mass * self.tail.pdf(x))

    def cdf(self, x: Floats) -> Floats:
        return np.where(x <= self.threshold, self.bulk.cdf(x), 1 - self.mass * (1 - self.tail.cdf(x)))


def fit_pareto_tail(bulk: Density, errors: Floats, tail_fraction: float) -> SplicedDensity:
    """Replace `bulk` by a Pareto tail over the highest `tail_fraction` of `errors`."""
    quantile = np.quantile(errors, [1 - tail_fraction])
    threshold = quantile.item()
    mass = max(1 - bulk.cdf(quantile).item(), _MIN_DENSITY)
    scale = mass / max(bulk.pdf(quantile).item(), _MIN_DENSITY)
    tail_errors = errors[errors > threshold]

    def compute_loss(shape: float) -> float:
        return -_compute_log_likelihood(stats.genpareto.pdf(tail_errors, shape, threshold, scale))

    shape = minimize_scalar(compute_loss, bounds=(-0.5, 1)).x if len(tail_errors) else 0
    return SplicedDensity(bulk, threshold, mass, stats.genpareto(shape, threshold, scale))


def compute_knownness(errors: Floats, known: Density, background: Density) -> Floats:
    """Return s = f_known / (f_known + f_background), or 0.5 where both densities are zero at `errors`."""
    f_known, f_background = (np.nan_to_num(f.pdf(errors)) + _MIN_DENSITY for f in (known, background))
    return f_known / (f_known + f_background)


def compute_noisy_or(probabilities: Floats) -> Floats:
    """Combine `probabilities` [N, L] over the levels, to [N]."""
    return 1 - (1 - probabilities).prod(axis=1)


def _compute_log_likelihood(densities: Floats) -> float:
    return float(np.log(np.where(np.isfinite(densities), densities, 0) + _MIN_DENSITY).sum())
