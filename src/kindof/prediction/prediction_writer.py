"""Writes the predictions file one line at a time, so that an interrupted run can resume."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from kindof.errors import KindofError
from kindof.results.detections import Detection, Detections, MaskedDetection
from kindof.system.filesystem import (
    compute_file_digest,
    lock_open_file,
    translate_write_errors,
    write_atomically,
)

ObjectCounts = dict[str, tuple[int, int]]  # the numbers of known and of unknown objects, by image path
_LINE_PREFIX = b'{"image": '
_RESTART_HINT = "or start again with --overwrite instead of --resume"


class PredictionWriter:
    """Writes a predictions file, with `settings_key` in each line so that runs are never mixed."""

    def __init__(self, path: Path, settings_key: str) -> None:
        self._path = path
        self._settings_key = settings_key
        self._stream: TextIO | None = None

    def open(self, images: Sequence[Path], resume: bool) -> ObjectCounts:
        """Lock and truncate the file. With `resume`, keep the valid lines, and return their counts."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        stream = self._open_stream()
        if not self._path.is_file():  # a pipe or a device
            return {}
        if not resume:
            stream.truncate(0)
            return {}
        counts, stale_numbers = self._read_lines(set(map(os.fspath, images)))
        if stale_numbers:
            with write_atomically(self._path.resolve()) as temporary_path:
                with self._path.open("rb") as old, temporary_path.open("wb") as new:
                    new.writelines(line for number, line in enumerate(old, 1) if number not in stale_numbers)
                stream.close()  # Windows cannot replace an open file
            self._open_stream()
        return counts

    def write(self, record: dict[str, Any], digest: str | None = None) -> None:
        """Append `record`, with the `digest` of its image file. Raises `KindofError` on a full disk."""
        if self._stream:
            record = record | {"settings": self._settings_key} | ({"digest": digest} if digest else {})
            with translate_write_errors(self._path):
                self._stream.write(json.dumps(record) + "\n")

    def close(self) -> None:
        if self._stream:
            with translate_write_errors(self._path):
                self._stream.close()

    def _open_stream(self) -> TextIO:
        self._stream = self._path.open("a", buffering=1, encoding="utf-8")
        if self._path.is_file():
            # Workers outlive a killed launcher, and a second run would duplicate their lines.
            lock_open_file(self._stream, f"another run is writing {self._path}; wait for it, or stop it")
        return self._stream

    def _read_lines(self, images: set[str]) -> tuple[ObjectCounts, set[int]]:
        """Return the valid lines' object counts, and the numbers of the truncated and the outdated lines."""
        counts = {}
        stale_numbers = set()
        write_time = self._path.stat().st_mtime
        with self._path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)]):
                    stale_numbers.add(line_number)  # truncated by a kill or a full disk
                    break
                location = f"{self._path}, line {line_number}"
                try:
                    record = json.loads(line)
                    image = str(record["image"])
                    settings_key = record["settings"]
                    is_known = [bool(detection["known"]) for detection in record["detections"]]
                except (ValueError, KeyError, TypeError):
                    raise KindofError(
                        f"{location} is not a valid prediction; delete it, {_RESTART_HINT}"
                    ) from None
                if settings_key != self._settings_key:
                    raise KindofError(
                        f"{location} is from another model or other options (key {settings_key},"
                        f" not {self._settings_key}); give the same ones, {_RESTART_HINT}"
                    )
                if image not in images:  # its output path could be assigned to another image
                    raise KindofError(
                        f"{location} is for {image}, which is not among the images; give the same sources,"
                        f" delete that line, {_RESTART_HINT}"
                    )
                if _is_unchanged(Path(image), record.get("digest"), write_time):
                    counts[image] = is_known.count(True), is_known.count(False)
                else:
                    stale_numbers.add(line_number)
        return counts, stale_numbers


def read_written_detections(path: Path) -> Iterator[Detections]:
    """Yield the labelled boxes and the masks of each line that `PredictionWriter` wrote to `path`."""
    with path.open("rb") as file:
        for record in map(json.loads, file):
            objects = tuple(map(_parse_detection, record["detections"]))
            yield Detections(record["image"], record["width"], record["height"], objects)


def _parse_detection(record: dict[str, Any]) -> Detection:
    values = tuple(record["box"]), record["score"], record["label"], record["known"]
    mask = record.get("segmentation")
    return MaskedDetection(*values, counts=tuple(mask["counts"])) if mask else Detection(*values)


def _is_unchanged(image: Path, digest: str | None, write_time: float) -> bool:
    """Return whether `image` has `digest` or, for a line without one, predates the file's `write_time`."""
    try:
        return compute_file_digest(image) == digest if digest else image.stat().st_mtime <= write_time
    except OSError:
        return False
