"""Recipe sections for the transformer network and its losses."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from kindof.config.base import Probability, StrictModel
from kindof.config.decoders import BoxDecoderConfig


class TransformerLossConfig(StrictModel):
    """How the transformer network's candidates and queries are assigned to targets, and weighted."""

    max_targets: PositiveInt = 112  # per view; the mined boxes with the lowest weights are dropped
    candidates_per_target: Annotated[int, Field(ge=2, le=75)] = 6  # positives of the dense head
    candidate_iou_power: NonNegativeFloat = 4  # a candidate's fitness is IoU ** this * score ** the next
    candidate_score_power: NonNegativeFloat = 0.5
    query_iou_power: NonNegativeFloat = 3  # the same for the one positive query of a target
    query_score_power: NonNegativeFloat = 0.6
    label_priority: NonNegativeFloat = 0.5  # a query's IoU with a target is scaled by 1 + this * its weight
    min_positive_iou: Probability = 0.15  # of a positive query's input box
    near_iou: Probability = 0.3  # above this, a query's IoU score is trained; below, it has no class
    quality_power: PositiveFloat = 1.5  # a positive query's objectness target is IoU ** this
    focal_power: NonNegativeFloat = 1.5  # a negative is weighted by its score ** this
    giou_weight: NonNegativeFloat = 2  # within a box loss
    l1_weight: NonNegativeFloat = 3
    base_box_weight: NonNegativeFloat = 0.2  # a box loss is weighted by this + IoU
    mined_box_weight: Probability = 0.4  # of a mined box in the box losses, relative to a labelled box
    duplicate_box_weight: Probability = 0.4  # of a query on an object, besides its positive
    group_weight: NonNegativeFloat = 0.3  # of a group in the class loss, relative to a class
    background_weight: NonNegativeFloat = 0.1  # in the rejection loss, relative to a query on a mined box
    empty_weight: NonNegativeFloat = 0.03  # of the groups of a query with no object, in the rejection loss


class ProbeConfig(StrictModel):
    """How `learn` fits probes. A separation is in standard deviations of the background's scores."""

    flip_dataset_size: NonNegativeInt = 50  # fewer images are also flipped
    max_rows: PositiveInt = 20_000  # queries of the new images, besides each object's best
    near_containment: Probability = 0.6  # of either box in the other; such a query is no class negative
    min_proposal_recall: Probability = 0.6  # of a label's objects; below it, the proposals are tuned
    min_side_length: NonNegativeFloat = 16  # input pixels; a smaller object does not count for that recall
    min_proposal_steps: PositiveInt = 60
    proposal_learning_rate: PositiveFloat = 3e-3

    whitening_shrinkage: PositiveFloat = 6  # times the mean variance, added to every variance
    new_image_fraction: Probability = 0.3  # of the whitening's weight; the memory has the remainder
    max_background_rows: PositiveInt = 6000  # that standardize a discriminant
    prior_correlation: Probability = 0.25  # of two objects of a label
    prior_pairs: PositiveFloat = 2  # the weight of that prior, in pairs of examples
    same_image_correlation: Probability = 0.6  # of two images' objects, relative to two in one image
    text_examples: NonNegativeFloat = 2  # the weight of a label's name, in examples
    min_separation: PositiveFloat = 5  # of a label from the background
    logit_range: PositiveFloat = 9  # from the background to a typical object, before the fit
    boundary: PositiveFloat = 0.6  # the initial decision boundary, as a fraction of the separation
    one_box_margin: NonNegativeFloat = 0.3  # added to it, over the number of boxes
    head_class_logit: float = -4  # the initial logit of a probe for a class that the head has
    negative_limit: PositiveFloat = 1.0  # fraction of the separation above which a row may lack its label
    stored_negative_limit: PositiveFloat = 0.6  # the same for the memory, which was never annotated for it
    min_negative_limit: PositiveFloat = 2  # of both, as a separation

    positive_weight: PositiveFloat = 4  # of a labelled object's best query; a negative's is its quality
    duplicate_weight: NonNegativeFloat = 0.2  # of the object's other queries, relative to that
    exemplar_weight: PositiveFloat = 30  # of an old class's stored query
    detection_threshold: Probability = 0.5  # class score at which an unlabelled query is an old class's
    detection_weight: NonNegativeFloat = 2  # times its quality, added to such a query's weight
    min_row_weight: PositiveFloat = 0.05  # added to a negative's quality
    weight_deviation: PositiveFloat = 0.05  # of the prior on each whitened weight of the class score
    quality_deviation: PositiveFloat = 0.04  # the same for the quality correction
    score_deviation: PositiveFloat = 0.2  # of that correction's weights for the network's scores
    bias_deviation: PositiveFloat = 1
    steps: PositiveInt = 40  # of L-BFGS


class TransformerConfig(BoxDecoderConfig):
    """Settings of the transformer network (the `transformer` key)."""

    empty_quality: Probability = 0.05
    width: Annotated[int, Field(ge=32, multiple_of=32)] = 256
    layer_count: PositiveInt = 3
    candidate_count: PositiveInt = 800  # top dense candidates, from which NMS selects the queries
    nms_iou: Probability = 0.7
    pooling_scale: PositiveFloat = 0.8  # a box is scaled by this before tokens are pooled in it
    max_slope: PositiveFloat = 2.5  # of the calibration of known scores, in logits
    larger_sizes: tuple[PositiveInt, ...] = (512, 640)  # that `train` tries in order, for small objects
    min_median_side_length: NonNegativeFloat = 20  # input pixels, of the labelled objects
    classifier_lr_multiplier: PositiveFloat = 5  # in `train`, since the rows of new classes are untrained
    losses: TransformerLossConfig = TransformerLossConfig()
    probes: ProbeConfig = ProbeConfig()
