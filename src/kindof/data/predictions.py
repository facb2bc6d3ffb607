"""The reader of predictions files: JSON Lines, with one record per image."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, FiniteFloat, GetPydanticSchema
from pydantic.dataclasses import dataclass

from kindof.errors import KindofError, translate_read_errors
from kindof.results import Detection, Detections
from kindof.system.filesystem import PathLike
from kindof.system.parsing import MAX_JSON_BYTES, read_lines


@dataclass(config=ConfigDict(coerce_numbers_to_str=True), slots=True)
class _DetectionRecord:
    box: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    score: FiniteFloat
    label: str
    known: bool
    path: tuple[str, ...] | None = None

    def to_detection(self) -> Detection:
        if self.box[2] < self.box[0] or self.box[3] < self.box[1]:
            raise ValueError("a box is left, top, right, bottom, not x, y, width, height")
        return Detection(self.box, self.score, self.label, self.known, self.path or ())


_DETECTION_SCHEMA = GetPydanticSchema(
    lambda _, handler: handler(Annotated[_DetectionRecord, AfterValidator(_DetectionRecord.to_detection)])
)


class _ImageRecord(BaseModel):
    image: str
    width: int = 0
    height: int = 0
    detections: tuple[Annotated[Detection, _DETECTION_SCHEMA], ...]


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector within the block, since it would rescan millions of detections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_disable_garbage_collection()
def read_predictions(path: PathLike) -> list[Detections]:
    """Return one `Detections` per line of the predictions file at `path`.

    Raises:
        KindofError: If the file is empty or malformed, or its boxes are not in pixels.
    """
    results = []
    for line_number, text in read_lines(Path(path).expanduser(), MAX_JSON_BYTES):
        with translate_read_errors(f"{path}, line {line_number}"):
            if text.startswith("[") or text == "{":
                raise ValueError(
                    "predictions are JSON Lines: one object per line and per image,"
                    " as `kindof predict --threshold 0 --json FILE` writes them"
                )
            record = _ImageRecord.model_validate_json(text)
        results.append(Detections(record.image, record.width, record.height, record.detections))
    if not results:
        raise KindofError(f"{path} is empty")
    if any(results) and all(max(detection.box) <= 1 for result in results for detection in result):
        raise KindofError(f"{path}: its boxes look like fractions of the image; give them in pixels")
    return results
