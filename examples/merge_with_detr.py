"""Add the objects that DETR misses: python examples/merge_with_detr.py photo.jpg out.jpg"""

import sys

import supervision as sv
import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from kindof import Detector

MODEL = "facebook/detr-resnet-50"


class Detr:
    """An example of an external detector."""

    def __init__(self) -> None:
        self.processor = AutoImageProcessor.from_pretrained(MODEL)
        self.model = AutoModelForObjectDetection.from_pretrained(MODEL).eval()

    @torch.inference_mode()
    def __call__(self, image: Image.Image, threshold: float = 0.7) -> sv.Detections:
        outputs = self.model(**self.processor(image, return_tensors="pt"))
        (result,) = self.processor.post_process_object_detection(outputs, threshold, [image.size[::-1]])
        return sv.Detections.from_transformers(result, self.model.config.id2label)


if __name__ == "__main__":
    image = ImageOps.exif_transpose(Image.open(sys.argv[1])).convert("RGB")
    detections = Detector.load("coco").predict(image, known=Detr()(image))
    for detection in detections.added:
        print(detection.label, detection.known, detection.score, detection.box)
    detections.draw().save(sys.argv[2])
