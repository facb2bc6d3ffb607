"""SigLIP 2's embeddings of image regions."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from kindof.config.teachers import TeachersConfig
from kindof.system.teacher_loading import load_teacher

_MIN_BOX_SIDE = 0.01


class Siglip:
    """The image encoder in `directory`. Raises `KindofError` if it is invalid."""

    def __init__(self, directory: Path, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import SiglipVisionModel

        self._model = load_teacher(SiglipVisionModel, directory).to(device, dtype)
        self.width: int = self._model.config.hidden_size

    def embed_crops(self, crops: Tensor) -> Tensor:
        """Map `crops` [K, 3, S, S], from -1 to 1, to unit vectors [K, E]."""
        if not len(crops):
            return crops.new_zeros(0, self.width)
        output = self._model(pixel_values=crops.to(self._model.dtype), interpolate_pos_encoding=True)
        return F.normalize(output.pooler_output.float(), dim=-1)


def crop_regions(
    pixels: Tensor, aspect: float, boxes: Tensor, masks: Tensor, config: TeachersConfig
) -> Tensor:
    """Return SigLIP's input for each box, with less contrast outside its mask.

    Args:
        pixels: [S, S, 3] from 0 to 255, an image that was stretched to a square.
        aspect: The original image's width over its height.
        boxes: [K, 4], xyxy as fractions of the image.
        masks: Logits [K, M, M] that cover the image.
        config: The crops' size, margin and contrast.
    """
    size = config.crop_size
    if not len(boxes):
        return boxes.new_zeros(0, 3, size, size)
    scale = boxes.new_tensor([aspect, 1])
    sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=_MIN_BOX_SIDE) * scale
    sides = (
        config.crop_scale * sides.maximum(config.min_crop_aspect * sides.amax(dim=1, keepdim=True)) / scale
    )
    centers = boxes[:, :2] + boxes[:, 2:] - 1  # `grid_sample` spans -1 to 1
    transforms = torch.cat([sides.diag_embed(), centers[..., None]], dim=2)
    grid = F.affine_grid(transforms, [len(boxes), 3, size, size], align_corners=False)
    image = pixels.permute(2, 0, 1)[None] / 127.5 - 1
    crops = F.grid_sample(image.expand(len(boxes), -1, -1, -1), grid, align_corners=False)
    dilated_masks = F.max_pool2d(masks[:, None].float(), 3, stride=1, padding=1).sigmoid()
    coverage = F.grid_sample(dilated_masks, grid, padding_mode="border", align_corners=False)
    return crops * (config.background_contrast + (1 - config.background_contrast) * coverage)
