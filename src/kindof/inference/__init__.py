"""Loading a model and detecting objects in images."""

from kindof.inference.detector import Detector, ImageOutputs
from kindof.inference.label_tree import build_postprocessor

__all__ = ["Detector", "ImageOutputs", "build_postprocessor"]
