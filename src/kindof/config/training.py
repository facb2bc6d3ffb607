"""Recipe sections for the training stages, their optimizers, `learn` and calibration."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from kindof.config.base import Probability, StrictModel


class Phase(StrictModel):
    """One fine-tuning stage of a schedule."""

    epochs: PositiveFloat
    learning_rate: PositiveFloat
    drops: list[PositiveFloat] = []  # epochs after which the learning rate is reduced
    most_steps: PositiveInt | None = None  # a longer phase, with its drops, is rescaled to this many steps

    def scale_length(self, factor: float) -> Self:
        """Return a copy with `epochs`, `drops` and `most_steps` multiplied by `factor`."""
        drops = [drop * factor for drop in self.drops]
        steps = self.most_steps and math.ceil(self.most_steps * factor)
        return self.model_copy(update={"epochs": self.epochs * factor, "drops": drops, "most_steps": steps})


class Task(StrictModel):
    """The phases of one `train` or `learn` run."""

    train: Phase
    self_training: Phase | None = None
    replay: Phase | None = None
    memory: PositiveInt = 2749  # maximum number of exemplar images

    def with_epochs(self, epochs: float) -> Self:
        """Return a copy whose `train` phase has `epochs`, with the other phases scaled in proportion."""
        factor = epochs / self.train.epochs
        phases = {name: phase.scale_length(factor) for name, phase in self if isinstance(phase, Phase)}
        return self.model_copy(update=phases)


class Schedule(StrictModel):
    """Settings for fine-tuning a whole model, including its backbone, on images."""

    optimiser: Literal["adamw", "sgd"] = "adamw"
    weight_decay: NonNegativeFloat = 1e-4
    backbone_rate: NonNegativeFloat = 0.1  # multiplies the backbone's learning rate
    warm_up: NonNegativeInt = 0  # steps
    clip: PositiveFloat = 0.1  # maximum gradient norm
    per_pass: PositiveInt = 2  # images per micro-batch; gradients accumulate to the recipe's `batch`
    distil: bool = False  # whether `learn` adds the previous model's detections as pseudo-labels
    tasks: Annotated[list[Task], Field(min_length=1)]

    def get_task(self, index: int) -> Task:
        """Return the task for `train` (`index` 0) or the `index`-th `learn`. The last task repeats."""
        return self.tasks[min(index, len(self.tasks) - 1)]


class CachedTrainingConfig(StrictModel):
    """Settings of the stages that train on cached backbone features."""

    auto_min_steps: PositiveInt = 400  # automatic epoch counts rise until a stage has this many steps
    warm_up_fraction: Probability = 0.5  # of `epochs`, before mining, when training from scratch
    self_training_fraction: PositiveFloat = 1 / 3  # of the steps with mined boxes, as in MEPU
    pretrained_lr_multiplier: PositiveFloat = 0.5  # for a box decoder that is already trained
    max_refiner_windows: PositiveInt = 160_000  # 0.8 GB of disk
    refiner_batch: PositiveInt = 256  # windows per step
    min_refiner_steps: PositiveInt = 100  # lower bound for a small data set
    max_query_bank_views: PositiveInt = 12_000  # about 2 GB of disk
    standardization_views: PositiveInt = 256  # views that give the head's input mean and deviation


class OptimizerConfig(StrictModel):
    """Optimizer settings for training on cached features and for a `schedule`."""

    warm_up_steps: PositiveInt = 30  # steps of linear warm-up
    decay_fraction: PositiveFloat = 0.7  # final fraction of the steps, over which the rate falls to 0
    max_gradient_norm: PositiveFloat = 2.0  # gradients are clipped to this norm
    muon_momentum: Probability = 0.9  # of Muon, which trains the hidden matrices
    sgd_momentum: Probability = 0.9  # with `optimiser: sgd`
    drop_factor: PositiveFloat = 0.1  # multiplies the learning rate at each of a phase's `drops`
    max_warm_up_divisor: PositiveInt = 10  # a phase warms up for at most its steps divided by this


class IncrementalConfig(StrictModel):
    """Settings of `learn`, and of the exemplars that a model keeps for it."""

    epochs: PositiveInt = 2  # of the box decoder, when learning from the feature memory
    min_box_steps: PositiveInt = 16  # lower bound for the box decoder
    box_lr_multiplier: PositiveFloat = 0.25  # of `learning_rate`
    min_unknown_score: Probability = 0.1  # of a strict model's query; with less, its object counts as missed
    min_frozen_few_shot_weight: Probability = 0.8  # a class with a lower weight needs a tuned box decoder
    few_shot_box_count: NonNegativeInt = 300  # replaces `plenty: 0` when learning from the feature memory
    few_shot_logit_bias: float = 0.9  # added in `train` to a class's logit, times its few-shot weight

    exemplars_per_extreme: PositiveInt = 25  # PROB: a class keeps its highest and lowest scoring instances
    max_dismissed_exemplars: PositiveInt = 500  # in the feature memory
    max_unlabelled_exemplars: PositiveInt = 4000  # background and unlabelled objects in the feature memory
    max_new_unlabelled_exemplars: PositiveInt = 1000  # per `learn`, so that older exemplars remain
    exemplar_quality_power: NonNegativeFloat = 2.0  # unlabelled exemplars are drawn by quality to this power

    teacher_threshold: Probability = 0.5  # a teacher score above this counts as a prediction
    pseudo_label_nms: Probability = 0.5  # IoU at which a teacher's box duplicates another box


class CalibrationConfig(StrictModel):
    """Settings for fitting scores and thresholds on validation images."""

    min_boxes: NonNegativeInt = 50  # with fewer validation boxes, the model is not calibrated
    max_fallback_images: PositiveInt = 100  # training images used instead, if there are no default weights
    # Calibrator weights by feature name, for a model with too few boxes. They were fitted on VOC.
    default_known_weights: dict[str, float] = {
        "log_quality": 1.0,
        "foreground": 1.6,
        "objectness": -0.5,
        "refined_iou": 0.6,
        "log_side": -0.4,
        "class_logit": 1.0,
        "bias": -0.4,
    }
    default_unknown_weights: dict[str, float] = {
        "log_quality": 2.3,
        "completeness": 2.3,
        "log_side": 0.9,
        "bias": 2.8,
    }
    objectness_weight: float = 0.3  # in the unknown ranking, per standard deviation
    completeness_weight: float = 1.0  # in the unknown ranking, relative to log quality
    size_weight: float = 0.5  # of the log side length, in the unknown ranking
    unknown_logit_scale: PositiveFloat = 0.6  # below 1: unknown objects score lower than known ones
    known_recall: Probability = 0.95  # fraction of known objects that reach the class threshold
    leaf_range: tuple[Probability, Probability] = (0.05, 0.45)  # limits of `thresholds.leaf`
    high_objectness_leaf_range: tuple[Probability, Probability] = (
        0.1,
        0.45,
    )  # limits of `thresholds.sure_leaf`
    known_range: tuple[Probability, Probability] = (0.25, 0.6)  # limits of `thresholds.known`
    min_unknown_threshold: Probability = 0.1  # lower limit of `thresholds.unknown`
    unknowns_per_image: NonNegativeFloat = 1.45  # mean number of displayed unknown boxes
    score_margin: Probability = 0.02  # allows for differences between processors
    blank_levels: tuple[Annotated[int, Field(ge=0, le=255)], ...] = (0, 128, 255)  # of frames with no box
    int8_range_images: NonNegativeInt = 16  # training images that a transformer's int8 ranges are measured on
    int8_check_images: PositiveInt = 32  # validation images on which int8 is compared with fp32
    int8_max_loss: float = 1.0  # points of AP that int8 may lose there, and still be the default precision
    max_crop_images: NonNegativeInt = 100  # images from which background crops are sampled
    crops_per_image: PositiveInt = 8  # candidate background crops
    crop_side_divisor: PositiveInt = 4  # a crop's side is the image's short side divided by this
    crop_false_positive_rate: Probability = 0.05  # fraction of background crops that may show a box
