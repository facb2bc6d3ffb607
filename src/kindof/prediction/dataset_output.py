"""The data set that `predict --format` writes: copies of the images, with the detections as labels."""

import os
import shutil
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from PIL import ExifTags, Image

from kindof.data.writers import WRITERS
from kindof.data.writers.base import DatasetContent
from kindof.errors import KindofError
from kindof.inference.detector import Detector
from kindof.portable.image_io import read_image
from kindof.prediction.prediction_writer import read_written_detections
from kindof.results import Detections
from kindof.results.image_files import save_image
from kindof.system.filesystem import compute_file_digest, write_atomically
from kindof.taxonomy import make_unused_name

UNKNOWN_CLASS = "unknown"
_DIGEST_FILE = ".kindof-digests"  # a line for each version of each text file that `predict` has written


class DatasetOutput:
    """A data set in `root`, with the classes of `detector` and, if `has_unknowns`, one for all unknowns.

    With `resume`, a label or index file that was edited after it was written is never replaced.
    """

    def __init__(self, root: Path, format: str, detector: Detector, has_unknowns: bool, resume: bool) -> None:
        self._root = root
        self._resume = resume
        self._previous_versions: set[bytes] = set()
        if resume and (root / _DIGEST_FILE).is_file():
            self._previous_versions = set((root / _DIGEST_FILE).read_bytes().splitlines())
        self._writer = WRITERS[format]
        self._class_ids: dict[str, int | str] = dict(
            detector.yolo_ids if format == "yolo" else detector.class_ids
        )
        self._unknown_class = make_unused_name(UNKNOWN_CLASS, self._class_ids)
        if has_unknowns:
            numeric_ids = [int(id_) for id_ in self._class_ids.values() if str(id_).isdecimal()]
            self._class_ids[self._unknown_class] = max(numeric_ids, default=0) + 1

    def has_image(self, path: Path) -> bool:
        """Return whether the image copy `path` and its label file, if the format has one, exist."""
        return path.is_file() and (self._writer.get_label_path(self._root, path) or path).is_file()

    def write_image(self, source: Path, detections: Detections, path: Path) -> None:
        """Copy `source` to `path`, and write its label file if the format has one."""
        if label_path := self._writer.get_label_path(self._root, path):
            text = self._writer.format_labels(self._convert_to_labels(detections, path))
            self._write_text(label_path, [text])
        copy_upright_image(source, path)

    def write_index(self, predictions_path: Path, copy_paths: Mapping[str, Path]) -> None:
        """Write the files that describe all the images of `predictions_path`, whose copies are given."""

        def read_images() -> Iterator[Detections]:
            for detections in read_written_detections(predictions_path):
                yield self._convert_to_labels(detections, copy_paths[str(detections.image)])

        for name, format_file in self._writer.index_files.items():
            self._write_text(self._root / name, format_file(DatasetContent(self._class_ids, read_images)))

    def _write_text(self, path: Path, chunks: Iterable[str]) -> None:
        """Write `path`. If it was edited, keep it, and raise `KindofError` if `chunks` are a new version."""

        def format_version(content_path: Path) -> bytes:
            return os.fsencode(f"{compute_file_digest(content_path)} {path.name}")

        is_edited = self._resume and path.is_file() and format_version(path) not in self._previous_versions
        with write_atomically(path) as temporary_path:
            with temporary_path.open("w", encoding="utf-8") as file:
                file.writelines(chunks)
            version = format_version(temporary_path)
            if not is_edited:
                with (self._root / _DIGEST_FILE).open("ab") as digest_file:
                    digest_file.write(version + b"\n")
            elif version in self._previous_versions:
                shutil.copy2(path, temporary_path)
            else:
                raise KindofError(
                    f"{path} has been edited, and --resume would replace it; move it out of {self._root},"
                    " and resume again"
                )

    def _convert_to_labels(self, detections: Detections, path: Path) -> Detections:
        objects = tuple(
            item if item.known else replace(item, label=self._unknown_class, known=True)
            for item in detections
        )
        yolo_ids = {name: id_ for name, id_ in self._class_ids.items() if isinstance(id_, int)}
        size = detections.width, detections.height
        return Detections(path.name, *size, objects, class_ids=self._class_ids, yolo_ids=yolo_ids)


def copy_upright_image(source: Path, path: Path) -> None:
    """Copy `source`. Re-encode it if tools could decode it differently, as with an orientation or 16 bits."""
    is_portable = False
    with suppress(SyntaxError, IndexError, struct.error), Image.open(source) as image:  # damaged EXIF data
        is_portable = (
            image.format == ("PNG" if path.suffix == ".png" else "JPEG")
            and image.mode in ("RGB", "L")
            and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        )
    if is_portable:
        with write_atomically(path) as temporary_path:
            shutil.copyfile(source, temporary_path)
    else:
        upright = read_image(source)
        upright.info = {}
        save_image(upright, path, quality=95, subsampling=0)
