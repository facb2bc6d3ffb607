"""Runs a detector on files and streams, and writes a predictions file and annotated copies."""

from kindof.prediction.predict_sources import PredictionSummary, predict

__all__ = ["PredictionSummary", "predict"]
