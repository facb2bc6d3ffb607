"""M-OWODB, S-OWODB and LVIS: train each task's model, evaluate it, and report the papers' tables."""

from kindof.benchmarking.runner import benchmark
from kindof.benchmarking.scoring import Result
from kindof.benchmarking.summary import Summary

__all__ = ["Result", "Summary", "benchmark"]
