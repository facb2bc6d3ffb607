"""Traces the backbone and the model into one ONNX file."""

import warnings
from pathlib import Path

import torch

from kindof.inference.detector import Detector
from kindof.model.module import Model
from kindof.networks.build import build_backbone
from kindof.portable.onnx_detector import INPUT_NAME
from kindof.portable.outputs import OUTPUT_NAMES

_OPSET_VERSION = 17


def get_output_names(detector: Detector) -> tuple[str, ...]:
    """Return the names of the graph's outputs, which include `semantics` only if `detector` takes prompts."""
    return tuple(name for name in OUTPUT_NAMES if detector.supports_prompts or name != "semantics")


def write_graph(detector: Detector, path: Path) -> None:
    """Write the fp32 graph of `detector`, from uint8 pixels [1, S, S, 3] to `GraphOutputs`, to `path`."""
    backbone = build_backbone(detector.spec.backbone)
    backbone.fix_input_size(detector.size)
    model = Model.load(detector.model_directory, detector.spec, detector.namer_path)
    names = get_output_names(detector)
    model.register_forward_hook(lambda _, __, outputs: tuple(getattr(outputs, name) for name in names))
    input_shape = 1, detector.size, detector.size, 3
    pixels = torch.randint(256, input_shape, dtype=torch.uint8, generator=torch.Generator())
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # tracing warns of every fixed shape
        torch.onnx.export(
            torch.nn.Sequential(backbone, model).eval(),
            (pixels,),
            str(path),
            input_names=[INPUT_NAME],
            output_names=names,
            opset_version=_OPSET_VERSION,
            dynamo=False,  # traced, as for OpenVINO
        )
