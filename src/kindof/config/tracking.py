"""Settings of the video tracker."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from kindof.config.base import Probability, StrictModel


class TrackingConfig(StrictModel):
    """The `tracking` section of `model.json`. Scores, IoUs and fractions are from 0 to 1."""

    box_margin: NonNegativeFloat = 0.25  # fraction of a box's size added on each side before matching
    min_iou: Probability = 0.3  # minimum IoU to match a track to a detection
    same_label_bonus: NonNegativeFloat = 0.2  # added to the IoU when ranking matches
    low_score_factor: Probability = 0.6  # times the threshold: the score that continues a track
    low_score_min_iou: Probability = 0.5  # minimum IoU to match a track to a low-score detection
    duplicate_iou: Probability = 0.5  # above it, a low-score detection duplicates a high-score one
    min_misses: PositiveInt = 2  # consecutive missed frames that end a track, at any frame rate
    extrapolation_seconds: NonNegativeFloat = 0.3  # how long a missed track's predicted box is reported
    velocity_window_seconds: PositiveFloat = 0.3  # time constant of the velocity estimate
    vote_half_life_seconds: PositiveFloat = 2.0  # half-life of a frame's weight in the label vote
    max_vote_step_seconds: PositiveFloat = 0.5  # a longer gap decays the votes only this much
    relabel_vote_ratio: float = Field(default=2.0, ge=1)  # lead over the current label that replaces it
