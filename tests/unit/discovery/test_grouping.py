from pathlib import Path

import numpy as np
import pytest
from support.discovery import DOG, FOX, ROCK, WOLF, make_embedding
from support.postprocessing import SPEC

from kindof import Detection
from kindof.config.discovery import DiscoveryConfig
from kindof.discovery import DetectedInstance, ImageInfo
from kindof.discovery.clustering import cluster_embeddings, find_groups, normalize_vectors, suggest_kind
from kindof.discovery.outliers import find_atypical
from kindof.discovery.static_objects import merge_static_objects
from kindof.model.feature_memory import FeatureMemory
from kindof.portable.detection import Level

CONFIG = DiscoveryConfig()


def make_instance(image_index, left=0, box_size=20, score=0.5, image_width=100, frames=1):
    detection = Detection((left, 0, left + box_size, box_size), score, "object", False, ("object",))
    image = ImageInfo(Path(f"{image_index}.jpg"), str(image_index), image_width, 100)
    return DetectedInstance(image, 0, detection, frames)


def test_static_object_needs_the_same_box_embedding_and_image_size():
    def count_frames(pairs):
        instances, embeddings = zip(*pairs, strict=True)
        merged, _ = merge_static_objects(instances, np.array(embeddings), CONFIG)
        return {int(instance.picture.digest): instance.frames for instance in merged}

    rock = make_embedding(ROCK, 0)
    occluded_rock = normalize_vectors(rock + 0.7 * make_embedding(FOX, 5))
    pairs = [
        (make_instance(0), rock),
        (make_instance(1, score=0.9), rock),
        (make_instance(2, left=50), rock),
        (make_instance(3, image_width=200), rock),
        (make_instance(4), make_embedding(ROCK, 1)),
        (make_instance(5), occluded_rock),
    ]
    assert count_frames(pairs) == {1: 2, 2: 1, 3: 1, 4: 1, 5: 1}
    # Once the object is confirmed as static, the occluded detection is merged too.
    pairs += [(make_instance(index), rock) for index in (6, 7, 8)]
    assert count_frames(pairs) == {1: 6, 2: 1, 3: 1, 4: 1}


def test_nested_boxes_in_one_image_are_one_member():
    part = make_instance(0, box_size=10, score=0.3)
    instances = [make_instance(0), part, make_instance(0, left=50), make_instance(1)]
    embeddings = np.array([make_embedding(FOX, identity) for identity in range(4)])
    groups, ungrouped_rows = find_groups(instances, embeddings, 0.6, 3, CONFIG)
    assert [sorted(rows) for rows in groups] == [[0, 2, 3]]
    assert ungrouped_rows == []


def test_static_object_suppresses_nested_boxes_in_other_frames():
    instances = [
        make_instance(1, box_size=10, score=0.9, frames=20),
        make_instance(0, frames=400),
        make_instance(2, box_size=12),
        make_instance(3, left=50),
        make_instance(4, image_width=200),
    ]
    embeddings = np.array([make_embedding(ROCK, identity) for identity in range(5)])
    groups, _ = find_groups(instances, embeddings, 0.6, 3, CONFIG)
    assert [sorted(rows) for rows in groups] == [[1, 3, 4]]


def test_blockwise_processing_matches_the_exact_result():
    config = DiscoveryConfig(block_size=100)
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(20), [600, *[20] * 19])
    embeddings = normalize_vectors(
        rng.normal(size=(20, 64))[labels] + 0.5 * rng.normal(size=(len(labels), 64))
    )
    clusters = cluster_embeddings(embeddings, 0.6, config)
    assert sorted((len(rows), len(set(labels[rows]))) for rows in clusters) == [(20, 1)] * 19 + [(600, 1)]
    instances = [make_instance(index) for index in range(600)]
    merged, _ = merge_static_objects(instances, np.tile(embeddings[0], (600, 1)), config)
    assert [instance.frames for instance in merged] == [600]


@pytest.mark.parametrize(
    ("profiles", "expected_path"),
    [
        ([{"food": 0.9, "fruit": 0.8}, {"food": 0.5, "fruit": 0.1}], ("food", "fruit")),
        ([{"food": 0.9, "fruit": 0.4}, {"food": 0.9, "bread": 0.4}], ("food",)),
        ([{"food": 0.5}, {"animal": 0.1}, {}], ("object",)),
    ],
)
def test_suggested_kind_is_the_deepest_group_with_a_sufficient_mean_score(profiles, expected_path):
    detections = [
        Detection((0, 0, 1, 1), 0.5, "object", False, (), tuple(Level(*item) for item in profile.items()))
        for profile in profiles
    ]
    assert suggest_kind(detections, min_score=0.3) == expected_path


def test_one_class_does_not_fill_the_atypical_list():
    exemplars = np.tile([make_embedding(category, n) for category in (DOG, FOX) for n in range(6)], 4)
    memory = FeatureMemory(exemplars, np.zeros((12, 6)), np.repeat([0, 1], 6))
    detections = [Detection((0, 0, 1, 1), 0.9, label, True) for label in ["dog"] * 50 + ["fox"]]
    instances = [make_instance(0)._replace(detection=detection) for detection in detections]
    embeddings = np.array([make_embedding(WOLF, 9)] * 50 + [make_embedding(WOLF, 0)])
    config = DiscoveryConfig(max_outliers=10, atypical_batch_size=3)
    backbone = SPEC.backbone.model_copy(update={"width": embeddings.shape[1]})
    spec = SPEC.model_copy(update={"classes": ["dog", "fox"], "discovery": config, "backbone": backbone})
    atypical = find_atypical(instances, embeddings, memory, spec)
    assert [instance.detection.label for instance in atypical] == ["dog"] * 3 + ["fox"] + ["dog"] * 6


def make_unit_vectors(*degrees):
    return np.column_stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]).astype(np.float32)


def test_groups_grow_from_their_clear_members():
    config = DiscoveryConfig(growth_fraction=0.8)
    # At similarity 0.9, linkage reaches 26 degrees, and growth 44.
    embeddings = make_unit_vectors(0, 1, -1, 40, -40, 50, -50, 180, 181, 182)
    is_clear = np.array([1, 1, 1, 1, 0, 0, 1, 0, 0, 0], dtype=bool)
    instances = [make_instance(index) for index in range(len(embeddings))]
    groups, ungrouped_rows = find_groups(instances, embeddings, 0.9, 3, config, is_clear)
    assert [sorted(rows) for rows in groups] == [[0, 1, 2, 3, 4]]
    assert ungrouped_rows == [6]
    assert find_groups(instances, embeddings, 0.9, 3, config, np.zeros_like(is_clear)) == ([], [])
