"""Open-world detection metrics for a model or a predictions file."""

# ruff: noqa: F401
from kindof.evaluation.bootstrap import Interval, compare_runs, compute_intervals
from kindof.evaluation.evaluate import evaluate, evaluate_detectors
from kindof.evaluation.matching import MATCH_IOU, Matches, Protocol, match_detections
from kindof.evaluation.metrics import (
    ClassResult,
    DisplayedClassResult,
    DisplayedMetrics,
    Metrics,
    compute_metrics,
)
from kindof.evaluation.report import Report
