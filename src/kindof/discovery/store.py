"""The SQLite store of detections and embeddings, which lets `discover` resume and regroup.

Rows are keyed by image digest, and the file name by all other inputs that affect the detections.
The store contains no pixels.
"""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from kindof.discovery.clustering import extract_appearance
from kindof.discovery.results import DetectedInstance, ImageInfo
from kindof.errors import KindofError, translate_read_errors
from kindof.inference.batch import compute_settings_key, map_images
from kindof.inference.detector import Detector
from kindof.portable.box_ops import Floats
from kindof.portable.detection import Detection, Level
from kindof.portable.image_io import read_image
from kindof.system.distributed import is_main_process, run_on_main_process
from kindof.system.filesystem import compute_file_digest
from kindof.system.progress import log

_FORMAT_VERSION = 1
_COMMIT_INTERVAL_SECONDS = 2
_SCHEMA = "images (digest TEXT PRIMARY KEY, width INT, height INT, found TEXT, looks BLOB)"
# `source` is "model" or "siglip", `number` is an index into `found`, and `vector` is float16 [E].
_SEMANTICS_SCHEMA = (
    "semantics (source TEXT, digest TEXT, number INT, vector BLOB, PRIMARY KEY (source, digest, number))"
)


class _ImageRow(NamedTuple):
    digest: str
    width: int
    height: int
    detections: str  # column `found`: JSON rows of box, score, known, path and profile
    embeddings: bytes  # column `looks`: float16 [N, W]
    semantics: dict[int, Floats]  # table `semantics`: of each unknown detection, if the model has them


class DetectionStore:
    """An open SQLite store of detections. Only the main process opens one."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._last_commit_time = time.monotonic()

    def read_image_sizes(self) -> dict[str, tuple[int, int]]:
        rows = self._database.execute("SELECT digest, width, height FROM images")
        return {digest: (width, height) for digest, width, height in rows}

    def insert_row(self, row: _ImageRow) -> None:
        query = "INSERT OR REPLACE INTO images (digest, width, height, found, looks) VALUES (?, ?, ?, ?, ?)"
        self._database.execute(query, (row.digest, row.width, row.height, row.detections, row.embeddings))
        for detection_index, embedding in row.semantics.items():
            self.insert_semantics("model", row.digest, detection_index, embedding)
        if time.monotonic() - self._last_commit_time > _COMMIT_INTERVAL_SECONDS:
            self._database.commit()
            self._last_commit_time = time.monotonic()

    def read_instances(
        self, images: Iterable[ImageInfo], width: int
    ) -> tuple[list[DetectedInstance], Floats]:
        """Return the N detections in `images`, and their appearance embeddings [N, `width`]."""
        instances = []
        buffer = bytearray()
        for image in images:
            query = "SELECT found, looks FROM images WHERE digest = ?"
            detections, embeddings = self._database.execute(query, [image.digest]).fetchone()
            buffer += embeddings
            for index, (box, score, known, path, levels, *_) in enumerate(json.loads(detections)):
                profile = tuple(Level(*level) for level in levels)
                detection = Detection(tuple(box), score, path[-1], known, tuple(path), profile)
                instances.append(DetectedInstance(image, index, detection))
        return instances, np.frombuffer(buffer, np.float16).reshape(-1, width)

    def insert_semantics(self, source: str, digest: str, detection_index: int, embedding: Floats) -> None:
        values = source, digest, detection_index, embedding.astype(np.float16).tobytes()
        self._database.execute("INSERT OR REPLACE INTO semantics VALUES (?, ?, ?, ?)", values)

    def read_semantics(self, source: str, instances: Iterable[DetectedInstance]) -> list[Floats]:
        """Return the embedding [E] from `source` of each of `instances` that has one."""
        query = "SELECT vector FROM semantics WHERE source = ? AND digest = ? AND number = ?"
        keys = [(source, instance.picture.digest, instance.detection_index) for instance in instances]
        return [
            np.frombuffer(row[0], np.float16) for key in keys for row in self._database.execute(query, key)
        ]

    def erase_crops(self) -> None:
        """Erase the column `crops`, in which version 0.1.0 stored a JPEG of every detection."""
        columns = [row[1] for row in self._database.execute("PRAGMA table_info(images)")]
        if "crops" in columns:
            # The column is renamed last, so that an interrupted erasure is repeated.
            self._database.executescript(
                "UPDATE images SET crops = NULL; VACUUM; ALTER TABLE images RENAME COLUMN crops TO unused"
            )


def get_store_path(directory: Path, detector: Detector, threshold: float | None) -> Path:
    return directory / f"{compute_settings_key(detector, _FORMAT_VERSION, threshold)}.sqlite"


@contextmanager
def open_store(path: Path) -> Iterator[DetectionStore]:
    """Open or create the store at `path`. Raises `KindofError` as `open_database` does."""
    with open_database(path) as database:
        database.execute(f"CREATE TABLE IF NOT EXISTS {_SCHEMA}")
        database.execute(f"CREATE TABLE IF NOT EXISTS {_SEMANTICS_SCHEMA}")
        yield DetectionStore(database)


@contextmanager
def open_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Open or create the database `path`. Raises `KindofError` if it is locked, unwritable or damaged."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path)) as database:
            try:
                yield database
            finally:
                database.commit()
    except sqlite3.OperationalError as error:
        raise KindofError(f"{path}: {error}; free disk space or stop the other run, and retry") from error
    except sqlite3.DatabaseError as error:
        raise KindofError(f"{path} is damaged; delete it, and the images will be read again") from error


def update_store(
    store_path: Path, image_paths: Sequence[Path], detector: Detector, threshold: float | None
) -> tuple[list[ImageInfo], list[str]]:
    """Run `detector` on the images not yet stored. Returns all readable images, and error messages."""

    def read_stored_sizes() -> dict[str, tuple[int, int]]:
        for path in sorted(store_path.parent.glob("*.sqlite")):
            with open_store(path) as store:
                store.erase_crops()
        with open_store(store_path) as store:
            return store.read_image_sizes()

    def process_image(path: Path) -> tuple[ImageInfo, _ImageRow | None]:
        with translate_read_errors(path):
            digest = compute_file_digest(path)
        if digest in sizes:
            return ImageInfo(path, digest, *sizes[digest]), None
        image = read_image(path)
        return ImageInfo(path, digest, *image.size), _build_row(digest, image, detector, threshold)

    sizes = run_on_main_process(read_stored_sizes)
    initial_count = len(sizes)
    images = []
    errors: list[str] = []
    with open_store(store_path) if is_main_process() else nullcontext() as store:
        for image, row in map_images(process_image, image_paths, "Detecting", errors, detector.lanes):
            images.append(image)
            if row and row.digest not in sizes:  # two workers may have processed copies of one image
                sizes[row.digest] = row.width, row.height
                if store:
                    store.insert_row(row)
    if reused_count := len(images) - (len(sizes) - initial_count):
        log.info("Images whose boxes were already stored: %d.", reused_count)
    return images, errors


def _build_row(digest: str, image: Image.Image, detector: Detector, threshold: float | None) -> _ImageRow:
    detections, embeddings, semantics = detector.postprocess_with_features(
        detector.run_model(image), threshold
    )
    entries = [(d.box, d.score, d.known, d.path, d.profile) for d in detections]
    appearance = extract_appearance(embeddings, detector.spec).astype(np.float16).tobytes()
    unknown_semantics = {i: row for i, row in enumerate(semantics) if row.size and not detections[i].known}
    return _ImageRow(digest, *image.size, json.dumps(entries), appearance, unknown_semantics)
