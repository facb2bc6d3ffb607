"""The teachers' cached outputs, one entry per image."""

from pathlib import Path

from safetensors.torch import load, save

from kindof.system.cache import get_cache_path, read_cache_entry, write_cache_entry
from kindof.teachers.structures import DetectorBoxes, TeacherBoxes


def get_entry_path(teacher_key: str, image_digest: str, detections: DetectorBoxes) -> Path:
    """Return the entry's path. It depends on the `detections`, which are SAM's prompts."""
    rounded = [column.half().tolist() for column in detections]
    return get_cache_path("proposals", teacher_key, image_digest, rounded)


def read_entry(path: Path) -> TeacherBoxes | None:
    """Return the boxes at `path`, or None if the entry is missing or corrupt."""
    stored = read_cache_entry(path)
    return None if stored is None else TeacherBoxes(**load(bytes(stored)))


def write_entry(path: Path, boxes: TeacherBoxes) -> None:
    """Store `boxes` at `path`, unless the cache is full or read-only."""
    write_cache_entry(path, save({name: column.contiguous() for name, column in boxes._asdict().items()}))
