"""Recipe sections for the heads, the calibrator and the papers' networks."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from kindof.config.base import Probability, StrictModel


class HeadConfig(StrictModel):
    """Settings that apply to every head."""

    open_set_margin: Probability = 0.1  # known-class score on a mined box above which there is a loss
    deviation_offset: PositiveFloat = 0.1  # added to each input channel's standard deviation


class TaroConfig(StrictModel):
    """Settings of the TARO head. `objectness`, `relabel` and `couple` are the paper's ablations."""

    objectness: Literal["sparsemax", "softmax"] = "sparsemax"
    relabel: bool = True
    couple: bool = True
    # At temperature 1 with n positives, a logit gap of 1 / n decides the sparsemax: less than step noise.
    temperature: PositiveFloat = 20.0
    initial_bias: float = -3.0  # of each node's logit


class ProbConfig(StrictModel):
    """Settings of the PROB head."""

    temperature: PositiveFloat = 1.3
    unknown_weight: NonNegativeFloat = 0.1  # of the unknown output in the class loss


class FlatConfig(StrictModel):
    """Prediction settings of the flat head."""

    unknown_gain: PositiveFloat = 5.0  # multiplies the unknown probability
    veto: PositiveFloat = 0.5  # a box has no known class if that product is higher


class CalibratorConfig(StrictModel):
    """Prediction settings of the calibrator."""

    max_side: PositiveFloat = 0.3  # fraction of the image side at which the size feature saturates
    few_shot_odds: PositiveFloat = 2.0  # rescales a few-shot class's score to match the other classes


class DetrConfig(StrictModel):
    """Settings of Deformable DETR."""

    width: Annotated[int, Field(ge=32, multiple_of=32)] = 256
    encoder_layers: PositiveInt = 6
    decoder_layers: PositiveInt = 6
    feed_forward: PositiveInt = 1024
    class_cost: NonNegativeFloat = 2.0  # the three weights of the matching cost
    l1_cost: NonNegativeFloat = 5.0
    giou_cost: NonNegativeFloat = 2.0
    sampling_lr_multiplier: NonNegativeFloat = 0.1  # for reference points and sampling offsets


class RcnnConfig(StrictModel):
    """Settings of Faster R-CNN."""

    pyramid_width: PositiveInt = 256
    width: PositiveInt = 1024
    regions: Annotated[int, Field(ge=4)] = 512  # sampled from each training image
    positive_region_fraction: Probability = 0.25
    positive_region_iou: Probability = 0.5
    anchors: PositiveInt = 256  # sampled from each training image
    positive_anchor_fraction: Probability = 0.5
    positive_anchor_iou: Probability = 0.7
    background_anchor_iou: Probability = 0.3
    proposal_nms_iou: Probability = 0.7
    oln_iou: Probability = 0.3  # a box above this IoU trains the IoU and centerness outputs


class SelectionConfig(StrictModel):
    """How a paper's network selects an image's top detections."""

    labels: Literal["one", "every"] = "one"  # one label per query, or every class and unknown
    nms: Probability = 1.0  # maximum IoU between boxes with the same label
    known_cut: Probability = 0.0  # scores must exceed these
    unknown_cut: Probability = 0.0
