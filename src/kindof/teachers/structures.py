"""The teachers' outputs for one image. Boxes are xyxy, as fractions of the image."""

from typing import NamedTuple, Self

from torch import Tensor


class DetectorBoxes(NamedTuple):
    """A detector's boxes, by descending score."""

    boxes: Tensor  # [N, 4]
    scores: Tensor  # [N]


class TeacherBoxes(NamedTuple):
    """K boxes from SAM or the detector. Columns are [K] unless noted."""

    boxes: Tensor  # [K, 4]
    mask_iou: Tensor  # as SAM predicts it
    stability: Tensor  # the mask's area at a logit of 1, over its area at -1
    fill: Tensor  # the mask's area over the box's
    level: Tensor  # which of its prompt's three masks it is
    votes: Tensor  # how many of SAM's masks have nearly this box
    detector_score: Tensor
    is_detector_only: Tensor  # 1 or 0
    embeddings: Tensor  # [K, E], SigLIP's unit vectors in float16; E is 0 without SigLIP

    def select_rows(self, index: Tensor) -> Self:
        """Return the boxes at `index`."""
        return type(self)(*(column[index] for column in self))
