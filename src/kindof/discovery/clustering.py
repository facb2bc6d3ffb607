"""Cluster appearance embeddings (unit vectors [N, W], compared by cosine) into ranked groups."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from kindof.config import ModelSpec
from kindof.config.discovery import DiscoveryConfig
from kindof.discovery.results import DetectedInstance
from kindof.portable.box_ops import Floats, Mask, box_area, box_intersection
from kindof.results import Detection
from kindof.taxonomy import OBJECT

Indices = NDArray[np.intp]


def extract_appearance(query_embeddings: Floats, spec: ModelSpec) -> Floats:
    """Map `query_embeddings` [N, D] to unit vectors. They are not centered, to be data-independent."""
    return normalize_vectors(query_embeddings[:, spec.appearance_channels])


def normalize_vectors(vectors: Floats) -> Floats:
    vectors = vectors.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def split_by_label(labels: NDArray[np.integer]) -> list[Indices]:
    """Return the indices of each distinct value of `labels`, in ascending order of value."""
    order = labels.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else []


def partition_rows(
    embeddings: Floats, rows: Indices, rng: np.random.Generator, config: DiscoveryConfig
) -> Iterator[Indices]:
    """Bisect `rows` recursively by 2-means until each block has at most `config.block_size` rows."""
    if len(rows) <= config.block_size:
        yield rows
        return
    sample_rows = rng.choice(rows, min(config.partition_sample_size, len(rows)), replace=False)
    sample = embeddings[sample_rows].astype(np.float32)
    center = sample.mean(axis=0)
    sample -= center
    direction = sample[0]
    for _ in range(config.partition_iterations):
        direction = np.sign(sample @ direction) @ sample
    chunks = np.array_split(rows, len(rows) // config.block_size)
    projections = np.concatenate([(embeddings[chunk] - center) @ direction for chunk in chunks])
    split_index = np.clip((projections < 0).sum(), len(rows) // 4, len(rows) - len(rows) // 4)
    for half in np.split(rows[projections.argsort()], [split_index]):
        yield from partition_rows(embeddings, half, rng, config)


def cluster_embeddings(embeddings: Floats, similarity: float, config: DiscoveryConfig) -> list[Indices]:
    """Cluster `embeddings` by average linkage down to `similarity`, exactly if they fit in one block."""
    clusters = list(np.arange(len(embeddings))[:, None])
    centroids = embeddings  # two clusters' mean similarity is the dot product of their centroids
    rng = np.random.default_rng(0)
    for _ in range(config.partition_rounds):
        merged_clusters = [
            np.concatenate([clusters[row] for row in block[rows]])
            for block in partition_rows(centroids, np.arange(len(centroids)), rng, config)
            for rows in _link_centroids(centroids[block].astype(np.float32), similarity)
        ]
        if len(clusters) <= config.block_size:
            break
        clusters = merged_clusters
        centroids = np.array([embeddings[rows].mean(axis=0, dtype=np.float32) for rows in clusters])
    return merged_clusters


def _link_centroids(centroids: Floats, similarity: float) -> list[Indices]:
    if len(centroids) < 2:
        return split_by_label(np.arange(len(centroids)))
    distances = (1 - squareform(centroids @ centroids.T, checks=False)).clip(min=0)
    return split_by_label(fcluster(linkage(distances, "average"), 1 - similarity, "distance"))


def grow_clusters(
    embeddings: Floats, is_clear: Mask, similarity: float, min_size: int, config: DiscoveryConfig
) -> list[Indices]:
    """Cluster the rows `is_clear`, merge clusters with near centroids, and add the rows that resemble one.

    A centroid averages out pose and occlusion, so it identifies an object better than any one member does.
    A row that is not clear and joins no cluster is omitted.
    """
    clear_rows = np.flatnonzero(is_clear)
    clusters = [clear_rows[rows] for rows in cluster_embeddings(embeddings[clear_rows], similarity, config)]
    seeds = [rows for rows in clusters if len(rows) >= min_size]
    if not seeds:
        return clusters

    def compute_centroids(members: Sequence[Indices]) -> Floats:
        return np.array([embeddings[rows].mean(axis=0, dtype=np.float32) for rows in members])

    merge_similarity = similarity + config.merge_fraction * (1 - similarity)
    merged = cluster_embeddings(normalize_vectors(compute_centroids(seeds)), merge_similarity, config)
    seeds = [np.concatenate([seeds[index] for index in indices]) for indices in merged]
    centroids = compute_centroids(seeds)
    labels = np.full(len(embeddings), -1)
    for start in range(0, len(embeddings), config.block_size):
        products = embeddings[start : start + config.block_size].astype(np.float32) @ centroids.T
        is_similar = products.max(axis=1) >= config.growth_fraction * similarity
        labels[start : start + config.block_size] = np.where(is_similar, products.argmax(axis=1), -1)
    for index, rows in enumerate(seeds):
        labels[rows] = index
    grouped_rows = np.flatnonzero(labels >= 0)
    remainders = [rows[labels[rows] < 0] for rows in clusters]
    return [grouped_rows[rows] for rows in split_by_label(labels[grouped_rows])] + list(
        filter(len, remainders)
    )


def find_groups(
    instances: Sequence[DetectedInstance],
    embeddings: Floats,
    similarity: float,
    min_size: int,
    config: DiscoveryConfig,
    is_clear: Mask | None = None,
) -> tuple[list[Indices], list[int]]:
    """Return the rows of each group (in rank order, most typical row first), and the ungrouped rows.

    A static object forms a group even alone, so that it can be dismissed, but ranks after recurring ones.
    With `is_clear`, the groups start from those rows and grow.
    """
    if is_clear is None:
        clusters = cluster_embeddings(embeddings, similarity, config)
    else:
        clusters = grow_clusters(embeddings, is_clear, similarity, min_size, config)
    ranked = []
    ungrouped_rows = []
    for rows in clusters:
        rows = _deduplicate_members(instances, rows, config)
        members = [instances[row] for row in rows]
        image_count = len({member.picture for member in members})
        max_frames = max(member.frames for member in members)
        is_recurring = len(rows) >= min_size and image_count >= min(config.min_group_images, min_size)
        if not is_recurring and max_frames < config.static_min_frames:
            ungrouped_rows += (rows if is_clear is None else rows[is_clear[rows]]).tolist()
            continue
        vectors = embeddings[rows].astype(np.float32)
        typicality = (vectors @ vectors.sum(axis=0) - 1) / max(1, len(rows) - 1)
        mean_score = np.mean([member.detection.score for member in members])
        priority = image_count * mean_score * typicality.mean() ** 2 if is_recurring else max_frames
        ranked.append(((is_recurring, priority), rows[np.argsort(-typicality, kind="stable")]))
    return [rows for _, rows in sorted(ranked, key=lambda pair: pair[0], reverse=True)], ungrouped_rows


def suggest_kind(detections: Sequence[Detection], min_score: float) -> tuple[str, ...]:
    """Return the top-scoring taxonomy path of `detections`, down to a mean score of `min_score`."""
    score_sums: dict[tuple[str, ...], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for detection in detections:
        names = tuple(level.name for level in detection.profile)
        for depth, (name, score) in enumerate(detection.profile):
            score_sums[names[:depth]][name] += score
    path: tuple[str, ...] = ()
    while child_sums := score_sums.get(path):
        best_child = max(child_sums, key=child_sums.__getitem__)
        if child_sums[best_child] < min_score * len(detections):
            break
        path += (best_child,)
    return path or (OBJECT,)


def _deduplicate_members(
    instances: Sequence[DetectedInstance], rows: Indices, config: DiscoveryConfig
) -> Indices:
    """Return `rows` without the lower-scoring of nested boxes in one image, or on one static object."""

    def suppress_nested(rows: list[int], suppressor_count: int) -> list[int]:
        if not suppressor_count or len(rows) == 1:
            return rows
        boxes = np.array([instances[row].detection.box for row in rows])
        min_areas = np.minimum.outer(box_area(boxes), box_area(boxes[:suppressor_count]))
        is_nested = box_intersection(boxes, boxes[:suppressor_count]) > config.nested_box_fraction * min_areas
        return np.array(rows)[~np.tril(is_nested, k=-1).any(axis=1)].tolist()

    rows_by_size = defaultdict(list)
    for row in sorted(rows.tolist(), key=lambda i: (-instances[i].frames, -instances[i].detection.score)):
        rows_by_size[instances[row].picture.width, instances[row].picture.height].append(row)
    rows_by_image = defaultdict(list)
    for size_rows in rows_by_size.values():
        static_count = sum(instances[row].frames >= config.static_min_frames for row in size_rows)
        for row in suppress_nested(size_rows, static_count):
            rows_by_image[instances[row].picture].append(row)
    return np.concatenate([suppress_nested(rows, len(rows)) for rows in rows_by_image.values()])
