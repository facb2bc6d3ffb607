"""Prediction results, their conversion to other formats, and their rendering."""

from kindof.results.detections import ADDED_IDS, Detection, Detections

__all__ = ["ADDED_IDS", "Detection", "Detections"]
