"""`MaskPredictor` maps boxes to SAM's input, and its masks back to the image."""

from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from kindof import Detection, Detections
from kindof.prediction import masks

SIZE = 40


class LeftHalfSam(torch.nn.Module):
    """Segments the left half of each box."""

    config = SimpleNamespace(prompt_encoder_config=SimpleNamespace(image_size=SIZE))

    def get_image_embeddings(self, pixels):
        assert pixels.shape == (1, 3, SIZE, SIZE)

    def forward(self, input_boxes, **_):
        logits = -torch.ones(1, input_boxes.shape[1], 1, SIZE, SIZE)
        for index, (left, top, right, bottom) in enumerate(input_boxes[0].int().tolist()):
            logits[0, index, 0, top:bottom, left : (left + right) // 2] = 1
        return SimpleNamespace(pred_masks=logits)


def test_each_box_gets_its_mask_in_image_coordinates(monkeypatch, tmp_path):
    monkeypatch.setattr(masks, "load_teacher", lambda *_: LeftHalfSam())
    monkeypatch.setattr(masks, "resolve_teacher", lambda *_, **__: SimpleNamespace(directory=tmp_path))
    objects = tuple(Detection((8 * index, 5, 8 * index + 8, 15), 0.9, "dog", True) for index in range(10))
    predictor = masks.MaskPredictor("sam", "cpu", None)
    detections = predictor.add_masks(Image.new("RGB", (80, SIZE)), Detections(None, 80, SIZE, objects))
    for index, record in enumerate(detections.to_dict()["detections"]):
        counts = record["segmentation"]["counts"]
        decoded = np.repeat(np.arange(len(counts)) % 2, counts).reshape(80, SIZE).T
        assert decoded.sum() == decoded[5:15, 8 * index : 8 * index + 4].sum() == 40
