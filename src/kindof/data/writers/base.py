"""The interface of a data set writer."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kindof.results import Detection, Detections


@dataclass(frozen=True, slots=True, kw_only=True)
class AnnotatedObject(Detection):
    """An object of an existing data set, with the flags that a writer keeps if its format has them."""

    crowd: bool = False
    difficult: bool = False
    area: float = 0  # COCO's `area`; 0 for that of the box


class DatasetContent(NamedTuple):
    """The classes and the images of a data set."""

    class_ids: Mapping[str, int | str]
    read_images: Callable[[], Iterator[Detections]]
    """Yields each image's objects, which are all known. `image` is a file name in the image directory."""


class DatasetWriter(NamedTuple):
    """One format's files, by path relative to the data set's root."""

    image_directory: str
    index_files: Mapping[str, Callable[[DatasetContent], Iterable[str]]]
    """The function that yields the text of each file that describes the whole data set."""
    label_pattern: str | None = None
    """The path of an image's label file, with `{}` for its stem, if the format has one."""
    format_labels: Callable[[Detections], str] = lambda _: ""

    def get_label_path(self, root: Path, image_path: Path) -> Path | None:
        return root / self.label_pattern.format(image_path.stem) if self.label_pattern else None


def format_json_array(records: Iterable[object]) -> Iterator[str]:
    """Yield the text of a JSON array of `records`, one per line, in constant memory."""
    yield "["
    for index, record in enumerate(records):
        yield f"{',' if index else ''}\n{json.dumps(record)}"
    yield "\n]"
