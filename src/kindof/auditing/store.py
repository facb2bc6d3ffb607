"""The SQLite store of a model's queries, which lets `audit` resume, and rerun quickly on corrected labels.

Rows are keyed by image digest, and depend on no label. The store contains no pixels.
"""

import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from kindof.data import Sample
from kindof.discovery.clustering import extract_appearance
from kindof.errors import translate_read_errors
from kindof.inference.batch import compute_settings_key, map_images
from kindof.inference.detector import Detector, ImageOutputs
from kindof.portable.box_ops import Floats, Indices, argsort_descending
from kindof.portable.labelling import GENERIC_LABEL
from kindof.system.filesystem import compute_file_digest

STORE_DIRECTORY = ".queries"
_FORMAT_VERSION = 1
MAX_QUERIES = 300
_INT8_MAX = 127


class ImageQueries(NamedTuple):
    """An image's Q queries by descending objectness, and the n of them that `predict` displays."""

    boxes: Floats  # [Q, 4] xyxy, as fractions of the image size
    scores: Floats  # [Q, C] probability that the box is correct with each of the model's classes
    objectness: Floats  # [Q] the higher of the calibrated known and unknown scores
    appearance: NDArray[np.int8]  # [Q, W] embeddings, each scaled to the range of int8
    displayed_queries: Indices  # [n]
    displayed_scores: Floats  # [n]
    displayed_nodes: Indices  # [n] indices into `list_node_names`

    @classmethod
    def from_outputs(cls, image: ImageOutputs, detector: Detector) -> Self:
        outputs = image.outputs
        boxes = outputs.boxes.clip(0, 1)
        has_area = ((boxes[:, 2:] - boxes[:, :2]) * [image.width, image.height] >= 1).all(axis=1)
        objectness = np.maximum(outputs.known, outputs.unknown) * has_area
        order = argsort_descending(objectness)[: min(MAX_QUERIES, int(np.count_nonzero(objectness)))]
        class_scores = outputs.nodes[order, : len(detector.classes)]
        top_scores = class_scores.max(axis=1).clip(min=np.finfo(np.float32).tiny)
        appearance = extract_appearance(outputs.embeddings[order], detector.spec)
        appearance *= _INT8_MAX / np.abs(appearance).max(axis=1, keepdims=True).clip(min=1e-12)
        rows = {query: row for row, query in enumerate(order.tolist())}
        pairs = detector.postprocessor.detect_with_queries(outputs, image.width, image.height)
        pairs = [(rows[query], detection) for query, detection in pairs if query in rows]
        names = list_node_names(detector)
        return cls(
            boxes=boxes[order].astype(np.float32),
            scores=(class_scores * (outputs.known[order] / top_scores)[:, None]).astype(np.float16),
            objectness=objectness[order].astype(np.float32),
            appearance=appearance.round().astype(np.int8),
            displayed_queries=np.array([row for row, _ in pairs], np.intp),
            displayed_scores=np.array([detection.score for _, detection in pairs], np.float32),
            displayed_nodes=np.array([names.index(detection.label) for _, detection in pairs], np.intp),
        )


def list_node_names(detector: Detector) -> list[str]:
    """Return every label that `detector` can give: its classes first, then its groups."""
    return [*detector.postprocessor.labeller.tree.names, GENERIC_LABEL]


def get_store_path(output_directory: Path, detector: Detector) -> Path:
    return output_directory / STORE_DIRECTORY / f"{compute_settings_key(detector, _FORMAT_VERSION)}.sqlite"


class QueryStore:
    """The table of queries in an open `database`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE IF NOT EXISTS queries (digest TEXT PRIMARY KEY, tensors BLOB)")

    def read_queries(self, digest: str) -> ImageQueries:
        [tensors] = self._database.execute(
            "SELECT tensors FROM queries WHERE digest = ?", [digest]
        ).fetchone()
        return ImageQueries(**load(tensors))

    def add_images(
        self, samples: Sequence[Sample], detector: Detector, errors: list[str]
    ) -> dict[Sample, str]:
        """Run `detector` on the `samples` not yet stored, and return the digest of each readable one."""
        stored_digests = {digest for (digest,) in self._database.execute("SELECT digest FROM queries")}

        def process_image(sample: Sample) -> tuple[Sample, str, bytes | None]:
            with translate_read_errors(sample.path):
                digest = compute_file_digest(sample.path)
            if digest in stored_digests:
                return sample, digest, None
            queries = ImageQueries.from_outputs(detector.run_model(sample.path), detector)
            return sample, digest, save({k: np.ascontiguousarray(v) for k, v in queries._asdict().items()})

        digests = {}
        for sample, digest, tensors in map_images(
            process_image, samples, "Detecting", errors, detector.lanes
        ):
            digests[sample] = digest
            if tensors:
                with self._database:
                    self._database.execute("INSERT OR REPLACE INTO queries VALUES (?, ?)", [digest, tensors])
        return digests
