"""Writing image files completely, and detecting truncated ones."""

import io
import os
from pathlib import Path
from typing import Any

from PIL import Image

from kindof.system.filesystem import write_atomically

_END_MARKERS = {".jpg": b"\xff\xd9", ".png": b"IEND\xaeB`\x82"}


def save_image(image: Image.Image, path: Path, **options: Any) -> None:
    """Write `image` to `path` atomically, with Pillow's `options`. Raises `KindofError` on a full disk."""
    buffer = io.BytesIO()  # Pillow's encoders ignore a short write to a file descriptor
    image.save(buffer, "PNG" if path.suffix.lower() == ".png" else "JPEG", **options)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def is_complete_image(path: Path) -> bool:
    """Return whether `path`, a `.jpg` or `.png` file of `save_image`, exists and has its end marker."""
    marker = _END_MARKERS[path.suffix]
    try:
        with path.open("rb") as file:
            file.seek(-len(marker), os.SEEK_END)
            return file.read() == marker
    except OSError:
        return False
