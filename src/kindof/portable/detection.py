"""The result type for one detected object."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Level(NamedTuple):
    """A taxonomy node's name and its score for one detection."""

    name: str
    score: float


@dataclass(frozen=True, slots=True)
class Detection:
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, in pixels of the original image after EXIF rotation."""
    score: float
    label: str
    """A class if `known`. Otherwise a group, or `object` when no group reaches the group threshold."""
    known: bool
    path: tuple[str, ...] = ()
    """The taxonomy nodes from the root to `label`."""
    profile: tuple[Level, ...] = field(default=(), compare=False)
    """The score at each level of `path`. For an unknown, it includes the groups below the threshold."""
    prompted: bool = field(default=False, kw_only=True)
    """Whether `label` is the name of a text or example prompt. Such a detection is `known`."""
    guess: str | None = field(default=None, kw_only=True)
    """For an unknown, the likeliest noun, if one is likely."""
