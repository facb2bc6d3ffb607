"""Recipe sections for the training inputs: the validation split, the cached views and augmentation."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from kindof.config.base import Probability, StrictModel


class InputsConfig(StrictModel):
    """How data sets are split, and which views and queries are cached (the `inputs` key)."""

    validation_fraction: Probability = 0.1  # of a data set that has no validation split
    max_validation_images: PositiveInt = 300  # per data set
    min_images_to_split: PositiveInt = 20  # a smaller data set gets no validation images
    validation_box_divisor: Annotated[int, Field(ge=2)] = 3  # at most 1 / this of a class's boxes is held out
    near_duplicate_distance: NonNegativeInt = 6  # Hamming distance between perceptual hashes, in bits
    empty_image_ratio: NonNegativeInt = 2  # `learn` keeps this many images without boxes per image with boxes
    flip_dataset_size: NonNegativeInt = 500  # a data set with fewer images also gets flipped views
    mosaic_flip: Probability = 0.5  # per tile; all tiles are flipped if each image appears only once
    min_known_side_length: NonNegativeFloat = 4  # pixels; a smaller known box in a mosaic is an ignore region
    min_mined_side_length: NonNegativeFloat = 8  # pixels; a smaller mined box is dropped
    bank_queries_per_view: Annotated[int, Field(ge=1, le=64)] = 56
    bank_known_ratio: PositiveInt = 3  # known queries sampled per query of each other kind


class AugmentationConfig(StrictModel):
    """DETR's random augmentation, for training on images (the `augmentation` key)."""

    flip: Probability = 0.5
    crop: Probability = 0.5
    smallest: Annotated[float, Field(gt=0, le=1)] = 0.6  # minimum scale, as a fraction of the input size
    colour: Probability = 0  # maximum relative change of brightness, contrast and saturation
    crop_short_sides: Annotated[list[PositiveInt], Field(min_length=1)] = [400, 500, 600]  # pixels
    min_crop_side: PositiveInt = 384  # pixels, in an image resized to one of `crop_short_sides`
    max_crop_side: PositiveInt = 600
    min_box_side_length: Probability = 1e-3  # as a fraction of the crop; a thinner box is dropped
    pad_value: Annotated[int, Field(ge=0, le=255)] = 128

    @model_validator(mode="after")
    def _check_crop_sides(self) -> Self:
        if self.min_crop_side > min(self.max_crop_side, *self.crop_short_sides):
            raise ValueError(f"min_crop_side={self.min_crop_side} exceeds max_crop_side or crop_short_sides")
        return self
