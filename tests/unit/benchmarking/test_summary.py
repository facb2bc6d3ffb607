from dataclasses import asdict

import pytest
from support.samples import make_sample

from kindof import Detection
from kindof.benchmarking import Result, Summary
from kindof.evaluation import compute_intervals, match_detections


def test_bootstrap_intervals_match_binomial_quantiles():
    box = (10, 10, 50, 50)
    samples = [make_sample(("cat", box), ("dog", box), ("kite", box)) for _ in range(100)]
    detections = [
        [Detection(box, 0.9, name, True) for name in ("cat", "dog")[: 1 + i % 2]] for i in range(100)
    ]
    result = compute_intervals(
        match_detections(samples, detections, ["cat", "dog"]), 100, "standard", {"dogs": [1]}
    )
    # The central 95% interval of Binomial(100, 0.5) is 40 to 60.
    expected = {"dogs": (50, 40, 60), "map": (75, 70, 80), "a_ose": (150, 140, 160)}
    for metric, values in expected.items():
        assert tuple(asdict(result[metric]).values()) == pytest.approx(values, abs=0.1)


def test_table_reports_mean_and_deviation_over_seeds():
    common = {"task": 1, "test": "coco/test", "protocol": "standard", "namer": True, "key": ""}
    common |= {"track": "teacher-assisted"}
    common |= {"recipe": "default", "backbone": "facebook/dinov2-small"}
    results = [
        Result(
            seed=seed,
            metrics={"map": value, "wilderness_impact": value / 1000},
            intervals={"map": (value - 2, value + 3)},
            evaluation={"images": 9, "seen_in_training": seed},
            **common,
        )
        for seed, value in enumerate([40, 42, 47])
    ]
    lines = Summary("m-owodb", results, []).to_markdown().splitlines()
    assert lines[0] == (
        "**M-OWODB on coco/test (9 images), teacher-assisted track,"
        " default recipe on facebook/dinov2-small, standard protocol, namer on, seeds 0, 1, 2**"
    )
    assert {"| mAP both | 43.0 ± 3.6 [41.0, 46.0] |", "| WI | 0.0430 ± 0.0036 |", "| HAcc |  |"} < set(lines)
    assert lines[-1].startswith("Up to 2 test images were among the training images")
