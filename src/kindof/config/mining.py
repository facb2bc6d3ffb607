"""The recipe section for mining unknown objects."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from kindof.config.base import Probability, StrictModel
from kindof.config.teachers import TeachersConfig

PROPOSAL_SOURCES = ("detector", "sam", "freesolo", "selective-search", "none")


class TapmConfig(StrictModel):
    """TAPM's autoencoder, error densities and prototypes (the `mining.tapm` key)."""

    max_samples: PositiveInt = 3000  # known boxes, and proposals, that the models are fitted to
    standardization_samples: PositiveInt = 500  # known boxes that set each channel's mean and deviation
    grid_size: PositiveInt = 3  # of RoIAlign
    level_side_lengths: list[PositiveInt] = [
        32,
        64,
        128,
        256,
    ]  # pixels: box sides that separate the feature levels
    head_count: PositiveInt = 2
    head_width: PositiveInt = 32
    encoder_layers: PositiveInt = 2
    max_gate: Probability = 0.3  # a fully open skip gate would copy the input and give zero error
    epochs: PositiveInt = 8
    max_steps: PositiveInt = 250
    batch: Annotated[int, Field(ge=2)] = 32  # known boxes per step; half as many proposals are added
    learning_rate: PositiveFloat = 3e-3
    contrastive_weight: NonNegativeFloat = 0.5
    margin: NonNegativeFloat = 0.5  # of the contrastive loss, as a cosine distance
    momentum: Probability = 0.9  # of the running prototype
    tail_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.05  # of proposal errors in the Pareto tail
    min_distinct_errors: Annotated[int, Field(ge=4)] = 20  # with fewer, the density is always a KDE
    max_kernels: PositiveInt = 1000  # of a KDE
    knownness_power: NonNegativeFloat = 4  # of `soft_labels: knownness`


class MiningConfig(StrictModel):
    """Proposal sources, box selection and soft labels (the `mining` key). TAPM's parts are off by default."""

    proposals: str = "detector"  # one of `PROPOSAL_SOURCES`, or the path of a COCO results file
    per_image: PositiveInt = 24
    soft_labels: Literal["none", "error", "tail", "knownness"] = "none"
    gate: bool = False
    self_training: bool = False

    # Exponents of the detector's named scores, whose product ranks its proposals. A higher `foreground`
    # favors objects that resemble the known classes, and a lower one admits background.
    score_powers: dict[str, NonNegativeFloat] = {"iou": 1, "refined_iou": 1, "foreground": 0.15}
    min_score: Probability = 0.11  # a detector proposal's confidence rises from 0 at this score
    full_confidence_score: Probability = 0.33  # to 1 at this one
    min_area: NonNegativeFloat = 2000  # square pixels; this and the next two filter external proposals
    max_area_fraction: Probability = 0.98
    max_aspect_ratio: PositiveFloat = 4
    freesolo_grids: Annotated[list[PositiveInt], Field(min_length=1)] = [4, 8, 12]  # query grid sizes
    freesolo_mask_threshold: Probability = 0.5
    search_size: Annotated[int, Field(ge=16, le=4096)] = 256  # pixels: Selective Search's input side
    search_agreement_iou: Probability = 0.8

    max_iou: Probability = 0.3  # with a known box, or with a higher-scoring proposal
    containment_threshold: Probability = 0.8  # fraction of a box's area above which it is inside another
    max_enclosed_fraction: Probability = 0.7  # of a known box's area that a proposal may cover
    container_fraction: PositiveFloat = 1 / 3  # of a class's objects that contain others, for full support
    min_weight: Probability = 0.01  # a mined box with a lower weight is dropped
    self_training_per_image: PositiveInt = 10
    self_training_fraction: Probability = 0.3  # of those boxes that is kept, over all images
    tapm: TapmConfig = TapmConfig()
    teachers: TeachersConfig = TeachersConfig()

    @property
    def needs_autoencoder(self) -> bool:
        return self.gate or self.soft_labels != "none"

    @model_validator(mode="after")
    def _check_score_range(self) -> Self:
        if self.min_score >= self.full_confidence_score:
            raise ValueError(f"min_score={self.min_score} must be below full_confidence_score")
        return self
