"""Recipe sections for the box decoders and the refiner."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from kindof.config.base import Probability, StrictModel


class BoxDecoderConfig(StrictModel):
    """Settings that every box decoder has: how its queries are assigned to targets."""

    positive_iou: Probability = 0.5  # a query above this IoU is matched
    background_iou: Probability = 0.4  # a query below this IoU is background
    empty_quality: Probability = 0.08  # background below this quality contains no unknown object either


class DenseDecoderConfig(BoxDecoderConfig):
    """Settings of the dense box decoder. Each token has a small, a medium and a large slot."""

    width: PositiveInt = 192
    bottleneck_width: PositiveInt = 96
    dilations: tuple[PositiveInt, ...] = (1, 2, 4, 1, 2, 1)  # one residual block each
    affinity_gain: PositiveFloat = 3.0
    initial_bias: float = -4.0  # of the foreground and objectness logits
    # Side lengths in tokens: each slot's anchor, and the range of objects that it is trained on.
    slot_side_lengths: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1.5, 5.0, 16.0)
    slot_min_side_lengths: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (0.0, 2.0, 7.0)
    slot_max_side_lengths: tuple[PositiveFloat, PositiveFloat] = (3.5, 11.0)  # the large slot has no maximum

    iou_exponent: NonNegativeFloat = 1.0  # quality is the product of the three scores to these powers
    foreground_exponent: NonNegativeFloat = 0.1
    objectness_exponent: NonNegativeFloat = 0.6
    nms_candidates: PositiveInt = 2000
    nms_iou: Probability = 0.6
    pooling_scale: PositiveFloat = 0.8  # a box is scaled by this before features are pooled in it
    similarity_gain: NonNegativeFloat = 3.0  # inverse temperature of the similarity-weighted pooling

    min_positives: PositiveInt = 3  # per object
    max_positives: PositiveInt = 24
    positive_fraction: Probability = 0.35  # of an object's eligible candidates
    match_iou_offset: NonNegativeFloat = 0.1  # match score = (IoU + offset) * exp(-decay * distance ** 2)
    match_distance_decay: NonNegativeFloat = 0.7
    mined_match_weight: NonNegativeFloat = 0.1  # so that a known object wins a shared candidate
    positive_count_exponent: NonNegativeFloat = 0.5  # a positive's weight is count ** -exponent
    soft_label_iou: Probability = 0.5  # above it, an unmatched eligible candidate has a nonzero target
    background_weight: NonNegativeFloat = 0.3
    min_distillation_weight: NonNegativeFloat = 0.003


class RefinerConfig(StrictModel):
    """Settings of the box refiner and the completeness score."""

    width: PositiveInt = 256
    window_cells: Annotated[int, Field(ge=8, multiple_of=4)] = 16  # along each side
    window_scale: PositiveFloat = 1.7  # relative to the box
    window_margin: NonNegativeFloat = 0.012  # added on each side, as a fraction of the image
    center_scale: PositiveFloat = 0.6  # the central region, relative to the box
    blur_size: Annotated[int, Field(ge=2)] = 4  # in thumbnail pixels
    step_fraction: Probability = 0.9  # of the predicted offset, for a box with foreground score 0
    quality_exponent: NonNegativeFloat = 0.4  # of the refined IoU, which multiplies the quality

    coherence_weight: float = 0.4  # the three terms of the completeness score
    image_similarity_weight: float = 1.7
    refined_iou_weight: float = 0.55

    windows_per_object: PositiveInt = 12  # training windows are known boxes with random jitter
    max_windows_per_image: PositiveInt = 64
    jitter: PositiveFloat = 0.22  # mean standard deviation, relative to the box size
    min_jitter_factor: NonNegativeFloat = 0.4  # each window multiplies `jitter` by a uniform factor
    jitter_factor_span: NonNegativeFloat = 1.2  # from that minimum to the minimum plus this
    center_jitter: NonNegativeFloat = 0.7  # multipliers of `jitter`
    size_jitter: NonNegativeFloat = 1.4
    min_jittered_iou: Probability = 0.15  # a box below this is replaced by its target
