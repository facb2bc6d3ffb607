"""Other detectors, from file to detections, in PyTorch and in OpenVINO.

Only DETR has its published weights. The others have random weights, which does not change their cost.
"""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor, nn
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.ops import FrozenBatchNorm2d, boxes
from torchvision.transforms.functional import to_tensor

from kindof.runtime import openvino_cpu

Predictor = Callable[[Any], object]

_NMS = "_batched_nms_coordinate_trick"


@dataclass
class Peer:
    network: nn.Module
    """Maps pixels to a tuple of tensors."""
    preprocess: Callable[[Image.Image], Tensor]
    postprocess: Callable[[Sequence[Tensor], Image.Image], object]

    def build_pytorch_predictor(self, device: str = "cpu", half: bool = False) -> Predictor:
        network = self.network.to(device)

        @torch.inference_mode()
        def run_network(pixels: Tensor) -> list[Tensor]:
            with torch.autocast(device, torch.float16, enabled=half):
                return [output.cpu().float() for output in network(pixels.to(device))]

        return self._build_predictor(run_network)

    def build_openvino_predictor(
        self, precision: str, examples: Sequence[Path], graph_path: Path
    ) -> Predictor:
        """Compile for the first example's size, caching the graph at `graph_path`. int8 requires `nncf`."""
        if not graph_path.is_file():
            inputs = [self.preprocess(Image.open(path).convert("RGB")) for path in examples]
            # Trace NMS instead of scripting it, because NNCF does not support branches in a graph.
            trace_nms = patch.object(boxes, _NMS, getattr(boxes, _NMS).__wrapped__)
            with torch.no_grad(), warnings.catch_warnings(action="ignore"), trace_nms:
                self.network(inputs[0])  # tracing fails on the call in which YOLO26 caches its anchors
                model = openvino_cpu.openvino.convert_model(
                    self.network, example_input=inputs[0], input=[inputs[0].shape]
                )
            openvino_cpu.openvino.save_model(
                _quantize_model(model, inputs) if precision == "int8" else model, graph_path
            )
        float_type = "bf16" if precision != "fp32" and openvino_cpu.has_bf16() else "f32"
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": float_type}
        compiled = openvino_cpu.get_core().compile_model(graph_path, "CPU", settings)
        return self._build_predictor(
            lambda pixels: [*map(torch.from_numpy, compiled(pixels.numpy()).to_tuple())]
        )

    def _build_predictor(self, network: Callable[[Tensor], Sequence[Tensor]]) -> Predictor:
        def predict_file(path: Path) -> object:
            image = Image.open(path).convert("RGB")
            return self.postprocess(network(self.preprocess(image)), image)

        return predict_file


def _quantize_model(model: Any, inputs: Sequence[Tensor]) -> Any:
    """Quantize to int8 with NNCF's transformer preset, which is the faster one for every peer."""
    sys.modules["openvino_telemetry"] = None  # NNCF sends telemetry if it can import this
    import nncf

    return nncf.quantize(
        model,
        nncf.Dataset([pixels.numpy() for pixels in inputs]),
        subset_size=len(inputs),
        model_type=nncf.ModelType.TRANSFORMER,
        advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
    )


class _TupleAdapter(nn.Module):
    def __init__(self, model: nn.Module, call_model: Callable[[Any, Tensor], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.model = model
        self.call_model = call_model
        self.eval().requires_grad_(False)
        for name, module in self.named_modules():  # keeps a random ResNet's activations in range
            is_norm = (
                isinstance(module, nn.BatchNorm2d | FrozenBatchNorm2d) or "Norm2d" in type(module).__name__
            )
            if name.endswith("bn3") and is_norm and (module.weight == 1).all():
                nn.init.constant_(module.weight, 0.1)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return self.call_model(self.model, pixels)


def build_faster_rcnn() -> Peer:
    """Build torchvision's R50-FPN, with its default of 1,000 proposals."""
    model = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None)
    network = _TupleAdapter(model, lambda model, pixels: tuple(model([pixels])[0].values()))
    return Peer(network, to_tensor, lambda outputs, _: outputs)


def _wrap_transformers_model(model: nn.Module, processor: Any, **extra_inputs: Tensor) -> Peer:
    def call_model(model: nn.Module, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = model(
            pixel_values=pixels, **{name: tensor.to(pixels.device) for name, tensor in extra_inputs.items()}
        )
        return output.logits, output.pred_boxes

    def postprocess(outputs: Sequence[Tensor], image: Image.Image) -> object:
        output = transformers.utils.ModelOutput(logits=outputs[0], pred_boxes=outputs[1])
        return processor.post_process_object_detection(output, 0.5, [(image.height, image.width)])

    return Peer(
        _TupleAdapter(model, call_model),
        lambda image: processor(image, return_tensors="pt").pixel_values,
        postprocess,
    )


def build_deformable_detr() -> Peer:
    model = transformers.DeformableDetrForObjectDetection(transformers.DeformableDetrConfig(num_labels=91))
    return _wrap_transformers_model(model, transformers.DeformableDetrImageProcessor())


def build_detr() -> Peer:
    name = "facebook/detr-resnet-50"
    model = transformers.DetrForObjectDetection.from_pretrained(name)
    return _wrap_transformers_model(model, transformers.AutoImageProcessor.from_pretrained(name))


def build_owlv2() -> Peer:
    """Build OWLv2 B/16 at 960 pixels with one text query, which is its fastest configuration."""
    config = transformers.Owlv2Config(vision_config={"image_size": 960, "patch_size": 16})
    token_ids = torch.arange(1, 17)[None]
    return _wrap_transformers_model(
        transformers.Owlv2ForObjectDetection(config),
        transformers.Owlv2ImageProcessor(),
        input_ids=token_ids,
        attention_mask=torch.ones_like(token_ids),
    )


def build_rf_detr_nano() -> Peer:
    """Build RF-DETR-N: a DINOv2-S with 2 x 2 attention windows at 384 pixels, and two decoder layers."""
    backbone = transformers.RfDetrDinov2Config(
        hidden_size=384,
        num_attention_heads=6,
        image_size=384,
        patch_size=16,
        num_windows=2,
        out_indices=[3, 6, 9, 12],
    )
    config = transformers.RfDetrConfig(
        backbone_config=backbone, decoder_layers=2, decoder_n_points=2, num_labels=91
    )
    processor = transformers.RfDetrImageProcessor(size={"height": 384, "width": 384}, do_pad=False)
    return _wrap_transformers_model(transformers.RfDetrForObjectDetection(config), processor)


def build_yolo26(scale: str) -> Peer:
    """Build YOLO26 at 640 x 640, its export's default, with fused layers and the head that needs no NMS."""
    os.environ["YOLO_OFFLINE"] = "1"  # otherwise the import checks the network, and usage is reported
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel(f"yolo26{scale}.yaml", verbose=False)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():  # without batch statistics, random activations vanish and become slow denormals
        model.train()(torch.rand(1, 3, 320, 320))
    model.end2end = True
    network = _TupleAdapter(model.eval().fuse(verbose=False), lambda model, pixels: (model(pixels)[0],))
    return Peer(
        network,
        lambda image: to_tensor(ImageOps.pad(image, (640, 640), Image.Resampling.BILINEAR))[None],
        lambda outputs, _: outputs[0][outputs[0][..., 4] > 0.25],
    )


PEERS: dict[str, Callable[[], Peer]] = {
    "faster-rcnn": build_faster_rcnn,
    "deformable-detr": build_deformable_detr,
    "detr": build_detr,
    "owlv2": build_owlv2,
    "rf-detr-n": build_rf_detr_nano,
}
if find_spec("ultralytics"):  # it is AGPL, so it is no dependency
    PEERS |= {f"yolo26{scale}": partial(build_yolo26, scale) for scale in "sl"}

PUBLISHED_APS = {"faster-rcnn": 37.0, "detr": 42.0, "rf-detr-n": 48.4, "yolo26s": 48.6, "yolo26l": 55.0}
"""The AP on COCO val2017 that each peer's authors report for their own weights, without quantization."""
