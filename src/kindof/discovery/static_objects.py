"""Merge the repeated detections of a static object in a fixed camera's frames into one instance."""

from collections.abc import Sequence

import numpy as np

from kindof.config.discovery import DiscoveryConfig
from kindof.discovery.clustering import Indices, partition_rows, split_by_label
from kindof.discovery.results import DetectedInstance
from kindof.portable.box_ops import Floats, box_iou


def merge_static_objects(
    instances: Sequence[DetectedInstance], embeddings: Floats, config: DiscoveryConfig
) -> tuple[list[DetectedInstance], Floats]:
    """Keep the best of the `instances` that agree in box, embedding and image size, and set its `frames`."""
    boxes = np.array([instance.detection.box for instance in instances])
    scores = np.array([instance.detection.score for instance in instances])
    # `known` is in the key, so that an object's unknown detections remain available for review.
    camera_keys = np.array([hash((i.picture.width, i.picture.height, i.detection.known)) for i in instances])
    parents = np.arange(len(instances))
    rng = np.random.default_rng(0)
    for rows in split_by_label(camera_keys):
        counts = np.ones(len(rows), dtype=np.intp)
        for _ in range(config.partition_rounds if len(rows) > config.block_size else 1):
            for block in partition_rows(embeddings, rows[counts > 0], rng, config):
                block_counts = counts[rows.searchsorted(block)]
                order = np.lexsort((-scores[block], -block_counts))
                block = block[order]
                vectors = embeddings[block].astype(np.float32)
                parents[block] = block[_assign_parents(boxes[block], vectors, block_counts[order], config)]
            parents[rows] = parents[parents[rows]]
            counts = np.bincount(rows.searchsorted(parents[rows]), minlength=len(rows))

    merged = [
        instances[parents[rows[0]]]._replace(frames=len({instances[row].picture for row in rows}))
        for rows in split_by_label(parents)
    ]
    return merged, embeddings[np.unique(parents)]


def _assign_parents(boxes: Floats, embeddings: Floats, counts: Indices, config: DiscoveryConfig) -> Indices:
    """Return a greedily chosen representative for each of `boxes`, which stand for `counts` detections."""
    parents = np.arange(len(boxes))
    is_unassigned = np.ones(len(boxes), dtype=bool)
    similarity = embeddings @ embeddings.T
    is_similar = similarity > config.static_min_similarity
    for index in np.flatnonzero((is_similar.sum(axis=1) > 1) | (counts >= config.static_min_frames)):
        if is_unassigned[index]:
            nearby = np.flatnonzero(is_unassigned & (similarity[index] > config.static_confirmed_similarity))
            nearby = nearby[box_iou(boxes[index, None], boxes[nearby])[0] > config.static_min_iou]
            similar = nearby[is_similar[index, nearby]]
            duplicates = nearby if counts[similar].sum() >= config.static_min_frames else similar
            if len(duplicates) > 1:
                parents[duplicates] = index
                is_unassigned[duplicates] = False
    return parents
