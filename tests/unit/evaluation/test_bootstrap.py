from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.stats import binom
from support.samples import make_sample

from kindof import Detection
from kindof.evaluation import compare_runs, compute_intervals, compute_metrics, match_detections
from kindof.evaluation.bootstrap import Resampler
from kindof.evaluation.report import format_difference_rows

A, B, C, D = ((x, 0, x + 20, 20) for x in (0, 25, 50, 75))  # disjoint boxes


@given(st.integers(0, 10**6), st.sampled_from(["standard", "published"]))
def test_weighted_metrics_equal_those_of_the_resampled_images(seed, protocol):
    rng = np.random.default_rng(seed)
    classes = ["dog", "cat"]
    names = [*classes, "zebra"]  # an object at A makes a hit on an unknown object
    samples = [
        make_sample(("zebra", A), *zip(rng.choice(names, 3), (A, B, C), strict=True)) for _ in range(5)
    ]
    scores = iter(rng.permutation(1000) / 1000)
    detections = [
        [Detection(box, next(scores), rng.choice(classes), rng.random() < 0.6) for box in (A, A, B, C, D)]
        for _ in samples
    ]
    indices = rng.integers(5, size=5)
    resampled_matches = match_detections(
        [samples[i] for i in indices], [detections[i] for i in indices], classes, protocol
    )
    resampler = Resampler(match_detections(samples, detections, classes, protocol), 5, protocol)
    expected = vars(compute_metrics(resampled_matches, classes, protocol))
    weights = np.stack([np.bincount(indices, minlength=5), np.ones(5)], axis=1)
    for name, (value, _) in resampler.compute_metrics(weights).items():
        assert (None if np.isnan(value) else value) == pytest.approx(expected[name]), name


def test_difference_interval_is_paired():
    """Both runs find the same 100 of 200 zebras, and one finds 20 more: a binomial proportion of 0.1."""
    samples = [make_sample(("zebra", A))] * 200
    better, worse = (
        match_detections(
            samples, [[Detection(A, 0.5, "object", False)] * (i < n) for i in range(200)], ["dog"]
        )
        for n in (120, 100)
    )
    differences = compare_runs(better, worse, 200)
    recall = differences["unknown_recall"]
    expected = 10, *(binom.ppf([0.025, 0.975], 200, 0.1) / 2)
    assert (recall.value, recall.low, recall.high) == pytest.approx(expected, abs=0.5)
    assert "map" not in differences


def test_open_set_intervals_match_binomial_quantiles():
    """All 100 dogs are found, below a box on a zebra in 50 images, or in 30 of those for the baseline."""
    samples = [make_sample(("dog", A), ("zebra", B))] * 100
    matches, baseline = (
        match_detections(
            samples,
            [
                [Detection(A, 0.5, "dog", True), *[Detection(B, 0.9, "dog", True)] * (i < n)]
                for i in range(100)
            ],
            ["dog"],
        )
        for n in (50, 30)
    )
    intervals = compute_intervals(matches, 100, "standard", {})
    counts = np.array([50, *binom.ppf([0.025, 0.975], 100, 0.5)])
    assert astuple(intervals["a_ose_objects"]) == pytest.approx(counts, abs=0.5)
    assert astuple(intervals["wilderness_impact"]) == pytest.approx(counts / (80 + counts), abs=0.003)
    differences = compare_runs(matches, baseline, 100)
    expected = 20, *binom.ppf([0.025, 0.975], 100, 0.2)
    assert astuple(differences["a_ose_objects"]) == pytest.approx(expected, abs=1)
    assert ["wilderness impact", f"{50 / 130 - 30 / 110:+.4f}"] in [
        row[:2] for row in format_difference_rows(differences)
    ]
