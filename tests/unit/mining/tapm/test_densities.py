from functools import partial

import numpy as np
import pytest
from scipy import stats

from kindof.config.mining import TapmConfig
from kindof.mining.tapm import densities

GRID = np.linspace(0, 4, 4001)
BIMODAL = densities.Mixture(np.array([0.3, 0.7]), np.array([0.5, 1.5]), np.array([0.1, 0.2]))
WEIBULL = stats.exponweib(2, 1.5, scale=0.7)

fit_kde = partial(densities.fit_kde, max_kernels=1000)
fit_best_density = partial(densities.fit_best_density, config=TapmConfig())
fit_pareto_tail = partial(densities.fit_pareto_tail, tail_fraction=0.05)


def sample_errors(density, count=2000):
    return np.interp(np.random.default_rng(0).random(count), density.cdf(GRID), GRID)


@pytest.mark.parametrize(
    ("fit", "expected"),
    [
        (densities.fit_gmm, BIMODAL),
        (densities.fit_exponentiated_weibull, WEIBULL),
        (fit_kde, WEIBULL),
        (fit_best_density, BIMODAL),
        (fit_best_density, WEIBULL),
    ],
)
def test_fit_recovers_the_distribution(fit, expected):
    assert np.abs(fit(sample_errors(expected)).cdf(GRID) - expected.cdf(GRID)).max() < 0.03


def test_kde_matches_scipy():
    errors = sample_errors(WEIBULL, 500)
    assert fit_kde(errors).pdf(GRID) == pytest.approx(stats.gaussian_kde(errors)(GRID), abs=1e-3)


@pytest.mark.parametrize("shape", [0.0, 0.4])
def test_pareto_tail_recovers_its_shape_and_splice_is_continuous(shape):
    expected = stats.genpareto(shape, scale=0.2)  # its tail above any threshold has the same shape
    spliced = fit_pareto_tail(expected, expected.rvs(20_000, random_state=0))
    assert spliced.tail.args[0] == pytest.approx(shape, abs=0.08)
    below, above = spliced.pdf(spliced.threshold + np.array([-1e-9, 1e-9]))
    assert below == pytest.approx(above)
    assert np.trapezoid(spliced.pdf(GRID), GRID) == pytest.approx(spliced.cdf(GRID)[-1], abs=1e-3)
    assert spliced.cdf(np.array([1e9])) == pytest.approx(1)


@pytest.mark.parametrize("errors", [[0.5], [0.4, 0.6], [0.5] * 99, [0.0] * 99, [0.5] * 98 + [90.0]])
def test_few_or_constant_errors_give_a_valid_density(errors):
    errors = np.array(errors)
    density = fit_pareto_tail(fit_best_density(errors), errors)
    at_mode, at_outlier = densities.compute_knownness(np.array([errors[0], 3.0]), density, stats.norm(3, 0.1))
    assert at_mode > 0.99
    assert at_outlier < 0.1
    assert np.isfinite(density.pdf(GRID)).all()
    assert (np.diff(density.cdf(GRID)) >= -1e-9).all()


def test_knownness_and_noisy_or_match_their_formulas():
    knownness = densities.compute_knownness(np.array([0.5, 1.5, 9]), stats.uniform(0, 1), stats.uniform(0, 3))
    assert knownness == pytest.approx([0.75, 0, 0.5], abs=1e-9)
    assert densities.compute_noisy_or(np.array([[0.5, 0.2], [0, 0]])) == pytest.approx([0.6, 0])
