"""The tracked detections and events of one video frame."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

from PIL import Image

from kindof.results import Detection, Detections
from kindof.results.drawing import Box, BoxAnnotation


@dataclass(frozen=True, slots=True, kw_only=True)
class TrackedDetection(Detection):
    track: int  # the track id, counted from 1 in each video
    held: bool = False  # the model missed the object in this frame, and `box` is extrapolated


class Event(NamedTuple):
    event: Literal["appeared", "left"]
    track: int
    time: float  # of the first or the last detection; the event is emitted later, once confirmed
    label: str
    known: bool
    box: Box


@dataclass(frozen=True, kw_only=True, eq=False)
class Frame(Detections):
    """One frame's result. `image` is the video's name, and `source` is the upright frame."""

    detections: tuple[TrackedDetection, ...]
    source: Image.Image
    frame: int | None  # from 0, counting skipped frames; None if it only carries the final `left` events
    time: float  # seconds since the first frame
    events: tuple[Event, ...]
    utc: datetime | None = None  # arrival time, for a live source

    def __iter__(self) -> Iterator[TrackedDetection]:
        return iter(self.detections)

    def _list_annotations(self) -> list[BoxAnnotation]:
        return [BoxAnnotation(item.box, item.label, item.score, item.known, item.track) for item in self]

    def to_dict(self, profiles: bool = False) -> dict[str, Any]:
        """Return one line of a predictions file, with confidence profiles if `profiles` is set."""
        line = super().to_dict(profiles)
        for entry, detection in zip(line["detections"], self.detections, strict=True):
            entry.update(track=detection.track, held=detection.held)
        header = {"image": self.image, "frame": self.frame, "time": self.time}
        if self.utc:
            header["utc"] = self.utc.isoformat(timespec="milliseconds")
        return header | line | {"events": [e._asdict() | {"box": list(e.box)} for e in self.events]}
