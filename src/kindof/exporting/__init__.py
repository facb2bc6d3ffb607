"""Exports a model as a directory that runs without kindof: an ONNX graph, labels and post-processing code."""

from kindof.exporting.export_model import ExportResult, export

__all__ = ["ExportResult", "export"]
