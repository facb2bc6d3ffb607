"""SAM 2.1's mask for each detected box."""

import threading
from dataclasses import fields, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from kindof.networks.backbones.features import normalize_pixels
from kindof.portable.image_io import ImageLike, read_reduced_image, resize_image
from kindof.results.detections import Detection, Detections, MaskedDetection
from kindof.system.teacher_loading import load_teacher
from kindof.teachers.loading import resolve_teacher

_PROMPTS_PER_BATCH = 8  # bounds the mask decoder's memory


class MaskPredictor:
    """The SAM 2 `name`, a directory or `id@revision`. Raises `KindofError` if it cannot be loaded."""

    def __init__(self, name: str, device: str, thread_count: int | None) -> None:
        from transformers import Sam2Model

        if thread_count:
            torch.set_num_threads(thread_count)
        directory = resolve_teacher(name, advice="or omit --masks").directory
        self._model = load_teacher(Sam2Model, directory).to(device)
        self._size = self._model.config.prompt_encoder_config.image_size
        self._device = device
        self._lock = threading.Lock()  # bounds memory to that of one image

    @torch.inference_mode()
    def add_masks(self, source: ImageLike, detections: Detections) -> Detections:
        """Return the `detections` of the image `source`, each with the mask of the object in its box."""
        if not detections:
            return detections
        image, _ = read_reduced_image(source, self._size)
        pixels = torch.from_numpy(resize_image(image, self._size, self._size)[None]).to(self._device)
        boxes = detections.xyxy * self._size / np.tile([detections.width, detections.height], 2)
        size = detections.height, detections.width
        masks: list[tuple[int, ...]] = []
        with self._lock:
            embeddings = self._model.get_image_embeddings(normalize_pixels(pixels).contiguous())
            for batch in torch.from_numpy(boxes).float().to(self._device).split(_PROMPTS_PER_BATCH):
                output = self._model(
                    image_embeddings=embeddings, input_boxes=batch[None], multimask_output=False
                )
                for logits in output.pred_masks[0]:  # [1, M, M]
                    mask = F.interpolate(logits[None], size, mode="bilinear")[0, 0] > 0
                    masks.append(encode_mask(mask.cpu().numpy(), detections[len(masks)].box))
        objects = tuple(
            MaskedDetection(**{key.name: getattr(item, key.name) for key in fields(Detection)}, counts=counts)
            for item, counts in zip(detections, masks, strict=True)
        )
        return replace(detections, detections=objects)


def encode_mask(mask: NDArray[np.bool_], box: tuple[float, ...]) -> tuple[int, ...]:
    """Return COCO's run lengths of the part of `mask` [H, W] inside `box`: by column, background first."""
    left, top = np.floor(box[:2]).astype(int).clip(min=0)
    right, bottom = np.ceil(box[2:]).astype(int)
    clipped = np.zeros_like(mask, order="F")
    clipped[top:bottom, left:right] = mask[top:bottom, left:right]
    changes = np.flatnonzero(np.diff(clipped.ravel(order="F"), prepend=False))
    return tuple(np.diff([0, *changes, mask.size]).tolist())
