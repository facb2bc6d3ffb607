"""SAM 2.1's boxes from point prompts: a grid, and the centers of the detector's boxes.

Shapes: B images of S x S pixels, P prompts, and masks of M = S / 4 pixels a side.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import nms

from kindof.config.teachers import TeachersConfig
from kindof.errors import translate_read_errors
from kindof.networks.backbones.features import normalize_pixels
from kindof.networks.box_ops import compute_area, compute_overlaps, compute_token_centers
from kindof.system.teacher_loading import load_teacher
from kindof.teachers.structures import TeacherBoxes

_MASKS_PER_PROMPT = 3
_MASK_STRIDE = 4
_FEATURE_STRIDES = (4, 8, 16)


class Sam:
    """The model in `directory`, for inputs of `config.size`. Raises `KindofError` if it is invalid."""

    def __init__(self, directory: Path, config: TeachersConfig, device: torch.device, dtype: torch.dtype):
        from transformers import Sam2Config, Sam2Model

        with translate_read_errors(f"the teacher in {directory} is not a SAM 2", KeyError, TypeError):
            stored = json.loads((directory / "config.json").read_bytes())
            feature_sizes = [[config.size // stride] * 2 for stride in _FEATURE_STRIDES]
            model_config = Sam2Config(
                vision_config=stored["vision_config"] | {"backbone_feature_sizes": feature_sizes},
                prompt_encoder_config=stored["prompt_encoder_config"] | {"image_size": config.size},
                mask_decoder_config=stored["mask_decoder_config"],
            )
        self._config = config
        self._dtype = dtype
        self._model = load_teacher(Sam2Model, directory, config=model_config).to(device)
        self._position = self._model.get_image_wide_positional_embeddings().to(dtype)
        # The prompt encoder stays in float32, which point coordinates need.
        self._model.vision_encoder.to(dtype)
        self._model.mask_decoder.to(dtype)
        self._model.no_memory_embedding.data = self._model.no_memory_embedding.data.to(dtype)
        self._grid = compute_token_centers(config.grid_size, device)

    def propose_boxes(self, pixels: Tensor, prompts: Sequence[Tensor]) -> list[tuple[TeacherBoxes, Tensor]]:
        """Return each image's boxes, and their mask logits [K, M, M].

        Args:
            pixels: [B, S, S, 3], from 0 to 255.
            prompts: Each image's detector boxes [N, 4], by descending score.
        """
        count = self._config.detector_prompts
        boxes = torch.stack(
            [F.pad(boxes[:count], (0, 0, 0, count - len(boxes[:count]))) for boxes in prompts]
        )
        centers = (boxes[..., :2] + boxes[..., 2:]) / 2
        points = torch.cat([self._grid.expand(len(pixels), -1, -1), centers], dim=1)
        points = points[:, :, None] * self._config.size
        sparse, dense = self._model.prompt_encoder(points, torch.ones_like(points[..., 0]).long(), None, None)
        features = self._model.get_image_embeddings(normalize_pixels(pixels).to(self._dtype).contiguous())
        masks, iou, *_ = self._model.mask_decoder(
            image_embeddings=features[-1].to(self._dtype),
            image_positional_embeddings=self._position.expand(len(pixels), -1, -1, -1),
            sparse_prompt_embeddings=sparse.to(self._dtype),
            dense_prompt_embeddings=dense.to(self._dtype),
            multimask_output=True,
            high_resolution_features=[level.to(self._dtype) for level in features[:-1]],
        )
        images = zip(masks.flatten(1, 2), iou.flatten(1).float(), strict=True)
        return [select_masks(image_masks, image_iou, self._config) for image_masks, image_iou in images]


def select_masks(masks: Tensor, mask_iou: Tensor, config: TeachersConfig) -> tuple[TeacherBoxes, Tensor]:
    """Apply NMS to one image's `masks` [3 P, M, M], and return the remaining boxes and masks."""
    boxes = compute_mask_boxes(masks)
    inner_area, area, outer_area = (
        (masks > logit).sum(dim=(1, 2), dtype=torch.int32) for logit in (1, 0, -1)
    )
    stability = inner_area / outer_area.clamp(min=1)
    fill = (area / masks[0].numel() / compute_area(boxes).clamp(min=1e-6)).clamp(max=1)
    scores = mask_iou * stability * (fill > config.min_fill)
    index = nms(boxes, scores, config.nms_iou)[: config.sam_boxes]
    index = index[scores[index] > 0]
    zeros = torch.zeros_like(scores[index])
    selected = TeacherBoxes(
        boxes=boxes[index],
        mask_iou=mask_iou[index],
        stability=stability[index],
        fill=fill[index],
        level=(index % _MASKS_PER_PROMPT).float(),
        votes=(compute_overlaps(boxes[index], boxes).iou > config.nms_iou).sum(dim=1).float(),
        detector_score=zeros,
        is_detector_only=zeros,
        embeddings=zeros[:, None][:, :0],
    )
    return selected, masks[index]


def compute_mask_boxes(masks: Tensor) -> Tensor:
    """Return the boxes [N, 4] of the logits `masks` [N, M, M], to the input's pixel. An empty mask's is 0."""
    starts = []
    ends = []
    for profile in (masks.amax(dim=1), masks.amax(dim=2)):
        is_inside = F.interpolate(profile[None].float(), scale_factor=_MASK_STRIDE, mode="linear")[0] > 0
        length = is_inside.shape[1]
        positions = torch.arange(length, device=masks.device)
        end = torch.where(is_inside, positions + 1, 0).amax(dim=1)
        starts.append(torch.where(is_inside, positions, length).amin(dim=1).minimum(end) / length)
        ends.append(end / length)
    return torch.stack([*starts, *ends], dim=1)
