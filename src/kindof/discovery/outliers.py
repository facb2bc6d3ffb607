"""Rank outliers: unknown objects in no group, and known detections far from their class."""

from collections.abc import Sequence

import numpy as np

from kindof.config import ModelSpec
from kindof.config.discovery import DiscoveryConfig
from kindof.discovery.clustering import extract_appearance, normalize_vectors
from kindof.discovery.results import DetectedInstance
from kindof.model.feature_memory import FeatureMemory
from kindof.portable.box_ops import Floats


def find_rare(
    instances: Sequence[DetectedInstance], embeddings: Floats, candidates: list[int], config: DiscoveryConfig
) -> list[DetectedInstance]:
    """Rank the rows `candidates` by score times cosine distance to the nearest instance in another image."""
    scores = np.array([instance.detection.score for instance in instances])
    rows = np.array(sorted(candidates, key=lambda row: -scores[row])[: config.rare_candidate_count], int)
    image_keys = np.array([hash(instance.picture) for instance in instances])
    vectors = embeddings[rows].astype(np.float32)
    max_similarity = np.zeros(len(rows))
    for start in range(0, len(instances), config.block_size):
        block = slice(start, start + config.block_size)
        similarity = vectors @ embeddings[block].astype(np.float32).T
        similarity[image_keys[rows, None] == image_keys[block]] = 0
        max_similarity = np.maximum(max_similarity, similarity.max(axis=1))
    rarity = scores[rows] * (1 - max_similarity)
    return [instances[row] for row in rows[np.argsort(-rarity, kind="stable")[: config.max_outliers]]]


def find_atypical(
    instances: Sequence[DetectedInstance],
    embeddings: Floats,
    memory: FeatureMemory,
    spec: ModelSpec,
) -> list[DetectedInstance]:
    """Rank known `instances` by relative distance to their class's prototype, round-robin over classes."""
    config = spec.discovery
    labels = np.array([instance.detection.label for instance in instances], str)
    ranked = []
    for class_index, name in enumerate(spec.classes):
        exemplars = extract_appearance(memory.embeddings[memory.classes == class_index], spec)
        if len(exemplars) >= config.atypical_min_exemplars:
            rows = np.flatnonzero(labels == name)
            prototype = normalize_vectors(exemplars.mean(axis=0))
            distances = (1 - embeddings[rows] @ prototype) / max(1 - (exemplars @ prototype).mean(), 1e-3)
            for rank, index in enumerate(np.argsort(-distances, kind="stable")[: config.max_outliers]):
                if distances[index] > config.atypical_min_distance:
                    ranked.append((rank // config.atypical_batch_size, -distances[index], rows[index]))
    return [instances[row] for *_, row in sorted(ranked)[: config.max_outliers]]
