"""The recipe section that only `pretrain` reads."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from kindof.config.base import Probability, StrictModel

_Range = tuple[PositiveFloat, PositiveFloat]
_CropSide = Annotated[float, Field(ge=0.01, le=1)]
_BudgetFraction = Annotated[float, Field(ge=0, le=0.45)]


class ViewSize(StrictModel):
    """One input size of a phase."""

    scale: Annotated[float, Field(ge=0.25, le=4)]  # relative to the model's size
    weight: PositiveFloat  # how often a batch has this size
    grids: tuple[PositiveFloat, NonNegativeFloat, NonNegativeFloat]  # weights of 1, 2 x 2 and 3 x 3 images


class SizePhase(StrictModel):
    """The input sizes up to the fraction `until` of the budget."""

    until: Probability
    sizes: Annotated[list[ViewSize], Field(min_length=1)]


class DeviceProfile(StrictModel):
    """The settings that depend on the device's speed."""

    batch: PositiveInt  # over all processes
    frozen_fraction: Probability  # of the backbone's blocks, from the first
    max_workers: NonNegativeInt  # DataLoader processes for each training process
    labelling_batch: PositiveInt  # images per call of the teachers or the detector
    memory_images: PositiveInt  # that the feature memory is selected from
    log_steps: PositiveInt
    phases: Annotated[list[SizePhase], Field(min_length=1)]  # in order; the last one runs to the end


class ViewsConfig(StrictModel):
    """Sampling and augmentation (the `pretraining.augmentation` key)."""

    rare_class_frequency: Probability = 0.04  # an image's repeat factor is sqrt(this / its rarest class's)
    max_repeat_factor: Annotated[float, Field(ge=1)] = 3
    unlabelled_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.32  # of the views
    min_mined_fraction: Probability = 0.35  # of a data set's views, if only some of its images are mined
    unlabelled_grids: tuple[PositiveFloat, NonNegativeFloat, NonNegativeFloat] = (2.5, 1, 0)  # multipliers
    edge_jitter: Annotated[float, Field(ge=0, le=0.4)] = 0.25  # of a mosaic's inner edges, in cells
    uncropped: Probability = 0.35  # of a view of one image
    single_crop: _Range = (0.65, 1.1)  # a crop's side over the image's, limited to 1
    mosaic_crop: _Range = (0.6, 1.1)
    aspect_jitter: NonNegativeFloat = 0.12  # of the log of each side of a crop
    background_fraction: Probability = 0.03  # of views without objects, so that a plain wall gets no box
    background_crop: tuple[_CropSide, _CropSide] = (0.1, 0.3)  # its side over the image's
    background_crop_count: PositiveInt = 8  # random crops; if each has an object, the view is plain gray
    max_background_weight: Probability = 0.25  # of a mined box that such a crop may overlap
    bicubic: Probability = 0.6  # other tiles are resized bilinearly
    flip: Probability = 0.5
    saturation: Probability = 0.4  # maximum relative change
    contrast: Probability = 0.25
    brightness: Probability = 0.25
    grayscale: Probability = 0.03
    min_known_visibility: Probability = 0.2  # the fraction of a box's area that a crop must contain
    min_mined_visibility: Probability = 0.35
    min_semantic_visibility: Probability = 0.6  # the same, to keep the teacher's embedding
    min_known_side_length: NonNegativeFloat = 1.5  # pixels
    min_mined_side_length: NonNegativeFloat = 3
    min_semantic_side: NonNegativeFloat = 8
    max_ignore_regions: PositiveInt = 8  # per view


class PretrainingLossConfig(StrictModel):
    """The losses that `pretrain` adds to `loss_weights` (the `pretraining.losses` key)."""

    candidate_class: NonNegativeFloat = 0.5  # of a linear classifier on the dense head's features
    class_candidates: PositiveInt = 2  # per target, in that loss
    first_layer_class: NonNegativeFloat = 0.3  # the same on the first decoder layer's state
    semantic_cosine: NonNegativeFloat = 5
    semantic_divergence: NonNegativeFloat = 0.6  # of the distributions over the vocabulary
    semantic_targets: PositiveInt = 64  # per view
    semantic_base_weight: NonNegativeFloat = 0.25  # a box counts as this + min(its weight, the next)
    semantic_max_weight: Probability = 0.5
    state_dropout: Probability = 0.25  # of views whose semantic output reads only the pooled tokens
    tokens: NonNegativeFloat = 3  # of the cosine distance to the stock DINOv2's tokens
    token_batch_divisor: PositiveInt = 16  # that loss uses 1 / this of a batch


class SelfTrainingConfig(StrictModel):
    """How the network labels the images that the teachers did not (the `pretraining.self_training` key)."""

    start: Probability = 0.25  # without `--from`: the fraction of the budget after the label-only phase
    budget_fraction: _BudgetFraction = 0.15
    image_cost: PositiveFloat = 0.3  # in views
    nms_iou: Probability = 0.6
    candidates: PositiveInt = 40  # per image
    boxes: PositiveInt = 20  # of those, how many get a weight
    discount_strength: Probability = 0.4  # how much of the discount for parts applies to a score
    known_nms_iou: Probability = 0.55  # this and the rest select known objects in unlabelled images
    known_boxes: PositiveInt = 24
    known_score_offset: Probability = 0.25  # such a box's weight is (score - this) / the next
    known_score_ramp: PositiveFloat = 0.25
    min_known_weight: Probability = 0.4


class EmbeddingConfig(StrictModel):
    """Which boxes SigLIP embeds with `--proposals detector` (the `pretraining.embedding` key)."""

    teacher_share: Annotated[float, Field(gt=0, lt=1)] = 0.5  # of `teacher_fraction`
    image_cost: PositiveFloat = 1.5  # in views
    mined_boxes: NonNegativeInt = 2  # per image, with the highest weights
    labelled_boxes: NonNegativeInt = 2  # per image, one for each of its rarest classes
    min_side: Probability = 0.08  # of a box, as a fraction of the image's


def _build_phase(until: float, *sizes: tuple[float, float, tuple[float, float, float]]) -> SizePhase:
    return SizePhase(until=until, sizes=[ViewSize(scale=s, weight=w, grids=g) for s, w, g in sizes])


_SMALL_GRIDS = (0.65, 0.35, 0)
_MEDIUM_GRIDS = (0.42, 0.56, 0.02)
_LARGE_GRIDS = (0.15, 0.75, 0.1)
_CUDA_PHASES = [
    _build_phase(0.65, (0.75, 0.5, _SMALL_GRIDS), (1, 0.43, _MEDIUM_GRIDS), (4 / 3, 0.07, _LARGE_GRIDS)),
    _build_phase(0.9, (0.75, 0.1, _SMALL_GRIDS), (1, 0.8, _MEDIUM_GRIDS), (4 / 3, 0.1, _LARGE_GRIDS)),
    _build_phase(1, (0.75, 0.1, _SMALL_GRIDS), (1, 0.8, (0.75, 0.25, 0)), (4 / 3, 0.1, (0.3, 0.7, 0))),
]
_CPU_PHASES = [
    _build_phase(0.7, (7 / 12, 0.5, _SMALL_GRIDS), (0.75, 0.5, (0.5, 0.5, 0))),
    _build_phase(1, (0.75, 0.5, (0.5, 0.5, 0)), (1, 0.5, _MEDIUM_GRIDS)),
]


class PretrainingConfig(StrictModel):
    """The budget, the labelling and the optimizers of `pretrain` (the `pretraining` key)."""

    minutes: PositiveFloat | None = None  # training ends at the first of these two limits
    views: PositiveInt | None = None
    default_minutes: PositiveFloat = 60  # if neither is set
    patch: Annotated[int, Field(ge=8, le=32, multiple_of=8)] = 16  # pixels, without `--from`
    proposals: Literal["sam", "detector", "none"] = "sam"
    detector: str | None = None  # a model of any recipe that proposes boxes instead of the trained network
    detector_size: PositiveInt | None = None  # its input side in pixels; by default its own
    label_only_fraction: _BudgetFraction = 0.15  # of the budget, if there is no trained detector yet
    teacher_fraction: _BudgetFraction = 0.2  # of the budget
    teacher_image_cost: PositiveFloat = 25  # in views
    mined_per_image: PositiveInt = 32
    embedding: EmbeddingConfig = EmbeddingConfig()

    learning_rate: PositiveFloat = 1e-3  # of AdamW
    muon_learning_rate: PositiveFloat = 2e-3
    backbone_learning_rate: PositiveFloat = 1.8e-4  # of the last block
    layer_decay: Probability = 0.85  # multiplies that rate for each earlier block
    offset_lr_multiplier: Probability = 0.2  # of the decoder's sampling offsets
    weight_decay: NonNegativeFloat = 0.04
    adam_betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.98)
    muon_momentum: Probability = 0.92
    max_gradient_norm: PositiveFloat = 3
    warm_up_steps: PositiveInt = 150
    max_warm_up_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1  # of the budget
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.65  # of the budget, with a falling rate
    final_lr_multiplier: Probability = 0.01

    validation_count: PositiveInt = 4  # evenly spaced; the last one is the calibration
    validation_images: PositiveInt = 100  # for all but the last
    namer_width: PositiveInt = 1024
    centroid_count: PositiveInt = 128  # of the namer's in-domain score

    cuda: DeviceProfile = DeviceProfile(
        batch=64,
        frozen_fraction=0,
        max_workers=14,
        labelling_batch=16,
        memory_images=7000,
        log_steps=500,
        phases=_CUDA_PHASES,
    )
    cpu: DeviceProfile = DeviceProfile(  # also for mps
        batch=8,
        frozen_fraction=2 / 3,
        max_workers=0,
        labelling_batch=1,
        memory_images=600,
        log_steps=10,
        phases=_CPU_PHASES,
    )
    augmentation: ViewsConfig = ViewsConfig()
    losses: PretrainingLossConfig = PretrainingLossConfig()
    self_training: SelfTrainingConfig = SelfTrainingConfig()

    @property
    def budget_seconds(self) -> float | None:
        """The time limit, or None if only `views` limits the run."""
        minutes = self.minutes or (None if self.views else self.default_minutes)
        return None if minutes is None else 60 * minutes

    @model_validator(mode="after")
    def _check_phase_order(self) -> Self:
        if self.label_only_fraction + self.self_training.start > 1:
            raise ValueError("label_only_fraction + self_training.start must be at most 1")
        return self
