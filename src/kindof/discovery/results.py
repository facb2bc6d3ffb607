"""The result types of `discover`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kindof.results import Detection


class ImageInfo(NamedTuple):
    path: Path
    digest: str
    width: int
    height: int


class DetectedInstance(NamedTuple):
    picture: ImageInfo
    detection_index: int  # among the image's detections
    detection: Detection
    frames: int = 1  # number of images with this static object; `detection` is the best of them


@dataclass(frozen=True)
class Group:
    name: str
    path: tuple[str, ...]  # from the taxonomy's root to the suggested kind
    members: list[DetectedInstance]  # by descending typicality
    suggested_name: str | None = None

    @property
    def kind(self) -> str:
        return self.path[-1]

    @property
    def images(self) -> int:
        return len({member.picture for member in self.members})


@dataclass(frozen=True)
class Discovery:
    images: int  # number of images read
    groups: list[Group]  # in rank order
    rare: list[DetectedInstance]  # unknown objects with no similar object in the collection
    atypical: list[DetectedInstance]  # known detections far from their class's prototype
    problems: list[str]  # an error message for each unreadable image

    def iter_numbered_lists(self) -> Iterator[tuple[str, dict[int, DetectedInstance]]]:
        """Yield each list's name and members, keyed by the numbers that all output files share."""
        first_number = 1
        group_lists = [(group.name, group.members) for group in self.groups]
        for name, members in [*group_lists, ("rare", self.rare), ("atypical", self.atypical)]:
            yield name, dict(enumerate(members, first_number))
            first_number += len(members)
