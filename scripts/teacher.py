"""Label a model's detections with an ImageNet classifier: the first step of making a namer.

    python scripts/teacher.py DATA --out FILE --model M [--teacher ID]

It reads the training images of DATA and none of their labels. FILE is the input of `scripts/namer.py`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from kindof import Detection, Detector
from kindof.portable.image_io import read_image, resize_image
from kindof.runtime.openvino_engine import CompiledGraph
from kindof.system.progress import track_progress
from kindof.taxonomy import load_wordnet
from kindof.training.inputs import read_training_data

MAX_BOXES = 12  # per image
MAX_KNOWN_BOXES = 2
MIN_KNOWN_SCORE = 0.5
CROP_SIZE = 128  # most boxes are smaller, and 224 is no more accurate at three times the cost
# Thin and small objects are recognized by their context, so a crop is larger than its box.
MIN_RELATIVE_SIDE = 0.9  # of the side of a square with the box's area
CONTEXT_SCALE = 1.2
CONTEXT_PIXELS = 8


class Teacher(nn.Module):
    """Maps uint8 crops [N, S, S, 3] to the classifier's pre-logits, which are far smaller than its logits."""

    def __init__(self, hub_id: str) -> None:
        super().__init__()
        self.classifier: Any = timm.create_model(f"hf-hub:{hub_id}", pretrained=True, img_size=CROP_SIZE)

    def forward(self, crops: Tensor) -> Tensor:
        mean = 255 * torch.tensor(self.classifier.pretrained_cfg["mean"])
        std = 255 * torch.tensor(self.classifier.pretrained_cfg["std"])
        features = self.classifier.forward_features(((crops.float() - mean) / std).permute(0, 3, 1, 2))
        return self.classifier.forward_head(features, pre_logits=True)

    def list_senses(self) -> list[str]:
        """Return the WordNet sense of each of the classifier's classes."""
        synset_ids = ImageNetInfo(infer_imagenet_subset(self.classifier)).label_names()
        return [load_wordnet().get_sense_at_offset(int(synset_id[1:])) for synset_id in synset_ids]


def select_detections(detections: Sequence[Detection]) -> list[Detection]:
    """Return the top detection of each of the top known classes, followed by the top unknown detections."""
    top_by_class: dict[str, Detection] = {}
    for detection in detections:
        if detection.known and detection.score > MIN_KNOWN_SCORE:
            top_by_class.setdefault(detection.label, detection)
    known = list(top_by_class.values())[:MAX_KNOWN_BOXES]
    unknown = [detection for detection in detections if not detection.known]
    return (known + unknown)[:MAX_BOXES]


def crop_with_context(image: Image.Image, box: Sequence[float]) -> np.ndarray:
    center = np.add(box[:2], box[2:]) / 2
    half_extent = np.subtract(box[2:], box[:2]) / 2
    half_extent = np.maximum(half_extent, MIN_RELATIVE_SIDE * np.sqrt(half_extent.prod()))
    half_extent = half_extent * CONTEXT_SCALE + CONTEXT_PIXELS
    corners = np.clip([center - half_extent, center + half_extent], 0, image.size)
    return resize_image(image.crop(corners.ravel().tolist()), CROP_SIZE, CROP_SIZE)


@torch.no_grad()
def main(
    data: Path, *, out: Path, model: str, teacher: str = "timm/vit_base_patch16_224.augreg_in21k"
) -> None:
    """Write `image` (indices), `box` (relative xyxy), `seen` (pre-logits) and the teacher's last layer."""
    detector = Detector.load(model, device="cpu", namer=False, precision="bf16")
    network = Teacher(teacher)
    crops = np.zeros((MAX_BOXES, CROP_SIZE, CROP_SIZE, 3), dtype=np.uint8)
    run_teacher = CompiledGraph("teacher", teacher, lambda: (network, crops), CROP_SIZE, use_fp32=False)
    examples = read_training_data([data]).all_examples

    columns: dict[str, list[Tensor]] = {"image": [], "box": [], "seen": []}
    for index, example in enumerate(track_progress(examples, "Labelling", len(examples))):
        image = read_image(example.sample.path)
        detections = select_detections(detector.predict(image, threshold=0).detections)
        boxes = torch.tensor([detection.box for detection in detections]).view(-1, 4)
        for row, box in enumerate(boxes.tolist()):
            crops[row] = crop_with_context(image, box)
        columns["image"].append(torch.full((len(boxes),), index))
        columns["box"].append(boxes / torch.tensor(image.size * 2))
        columns["seen"].append(torch.from_numpy(run_teacher(crops)["features"][: len(boxes)]).half())

    labels = {name: torch.cat(tensors) for name, tensors in columns.items()}
    metadata = {"teacher": teacher, "senses": " ".join(network.list_senses())}
    save_file(labels | network.classifier.get_classifier().state_dict(), out, metadata)


if __name__ == "__main__":
    cyclopts.run(main)
