"""The recipe section for the teachers, SAM 2.1 and SigLIP 2, and for the fusion of their boxes."""

from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from kindof.config.base import Probability, StrictModel

_OptionalName = Annotated[str | None, BeforeValidator(lambda value: None if value == "none" else value)]


class FusionConfig(StrictModel):
    """How the teachers' boxes get soft weights (the `mining.teachers.fusion` key)."""

    max_fit_images: PositiveInt = 3000
    positive_iou: Probability = 0.6  # with a labelled box, for a positive of the logistic regression
    negative_iou: Probability = 0.4
    negative_ratio: PositiveFloat = 3  # the negatives' total weight over the positives', for each box size
    cue_weight: NonNegativeFloat = 1  # of the regression's logit
    detector_weight: NonNegativeFloat = 1  # of the log of the detector's score
    size_weight: float = 0  # of the log of the box's side
    logit_deviation: PositiveFloat = 1.6  # the fused logits are scaled to this standard deviation
    boxes_per_image: PositiveFloat = 3  # on average, this many unlabelled boxes get over half of `max_weight`
    max_weight: Probability = 0.9
    min_weight: Probability = 0.04  # a box with a lower weight is dropped
    containment_threshold: Probability = 0.85  # fraction of a box's area above which it is inside another
    label_iou: Probability = 0.5  # from this IoU with a labelled box, a box has weight 0
    part_discount: Probability = 0.85  # a large part of a labelled box loses this fraction of its weight
    part_slope: NonNegativeFloat = 2.2  # the loss grows as this * the ratio of the sides - `part_offset`
    part_offset: NonNegativeFloat = 0.35


class TeachersConfig(StrictModel):
    """The teachers of `--proposals sam` (the `mining.teachers` key). Each is `id@revision` or a directory."""

    sam: str = "facebook/sam2.1-hiera-tiny@de431c4043854a71d8101e17995dfe596bf101a5"
    siglip: _OptionalName = "google/siglip2-base-patch16-224@75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
    vocabulary: str | None = None  # a model or a file that replaces the shipped text embeddings
    size: Annotated[int, Field(ge=64, le=1024, multiple_of=32)] = 512  # pixels: SAM's input side
    grid_size: PositiveInt = 12  # point prompts along each side
    detector_boxes: PositiveInt = 48  # per image
    detector_prompts: NonNegativeInt = 40  # of those, how many have their center as a point prompt
    sam_boxes: PositiveInt = 96  # per image, after NMS
    merged_boxes: PositiveInt = 48  # per image, from both sources
    min_fill: Probability = 0.06  # a mask's area over its box's
    nms_iou: Probability = 0.7
    same_object_iou: Probability = 0.65  # above this, two boxes are on one object
    agreement_iou: Probability = 0.4  # SAM's box inherits a detector box's score from this IoU,
    agreement_ramp: PositiveFloat = 0.35  # and all of it from this much more
    detector_only_score: Probability = 0.3  # replaces SAM's score for a box that only the detector found
    crop_size: PositiveInt = 160  # pixels: SigLIP's input side
    crop_scale: PositiveFloat = 1.15  # of a crop, relative to its box
    min_crop_aspect: Probability = 0.7  # a crop's short side over its long side
    background_contrast: Probability = 0.35  # of a crop's pixels outside SAM's mask
    fusion: FusionConfig = FusionConfig()
