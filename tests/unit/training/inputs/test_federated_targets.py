import pytest
import torch
from support.lvis import BOX_A, BOX_B, TRAIN_FILE, make_image_files, make_lvis_json
from support.samples import write_files

import kindof
from kindof.config.decoders import DenseDecoderConfig
from kindof.config.inputs import InputsConfig
from kindof.heads import HeadOutput, Layout, QueryTargets, TaroHead
from kindof.networks import Assignment, Counts
from kindof.networks.decoders.dense_losses import assign_candidates
from kindof.training.inputs import Tile, View, build_image_targets, read_training_data


def test_labelled_classes_are_per_image_and_intersected_in_mosaics(tmp_path):
    images = [
        ("train2017", 1, [("dog", BOX_A), ("kitten", BOX_B)], ["necktie", "wagon"], ["kitten"]),
        ("train2017", 2, [("necktie", BOX_A)], ["kitten"], []),
    ]
    write_files(tmp_path, {TRAIN_FILE: make_lvis_json(*images), **make_image_files(*images)})
    data = read_training_data([tmp_path / TRAIN_FILE], None, None)
    assert data.classes == ["dog", "necktie", "kitten"]
    first, second = data.all_examples
    targets_by_example = {
        example: build_image_targets(example, data.classes) for example in data.all_examples
    }
    assert targets_by_example[first].classes.tolist() == [0, 2]
    assert targets_by_example[first].labelled.tolist() == [True, True, False]
    assert targets_by_example[second].labelled.tolist() == [False, True, True]
    mosaic = View((Tile(first), Tile(second), Tile(second), Tile(first)))
    assert mosaic.transform_targets(targets_by_example, 112, InputsConfig()).labelled.tolist() == [
        False,
        True,
        False,
    ]


def test_mosaic_without_exhaustive_classes_has_background(tmp_path):
    images = [("train2017", 1, [("dog", BOX_A)], [], []), ("train2017", 2, [("necktie", BOX_A)], [], [])]
    write_files(tmp_path, {TRAIN_FILE: make_lvis_json(*images), **make_image_files(*images)})
    data = read_training_data([tmp_path / TRAIN_FILE], None, None)
    targets_by_example = {
        example: build_image_targets(example, data.classes) for example in data.all_examples
    }
    targets = View(2 * tuple(map(Tile, data.all_examples))).transform_targets(
        targets_by_example, 112, InputsConfig()
    )
    assert not targets.labelled.any()
    assert targets.has_background
    config = DenseDecoderConfig()
    candidates = assign_candidates(torch.rand(8 * 8 * 3, 4).sort().values, targets, config)
    background_weights = candidates.foreground_weight[~candidates.is_known].unique().tolist()
    assert background_weights == pytest.approx([config.background_weight])

    head = TaroHead(Layout(4, 1, 2, [2, 2, -1]), kindof.Recipe())
    all_true = torch.ones(1, 1, dtype=torch.bool)
    scores = torch.full((1, 1, 3), -1.0, requires_grad=True)
    query = QueryTargets.from_assignment([targets], Assignment(torch.tensor([[-1]]), all_true, all_true))
    head.losses(HeadOutput(torch.zeros(1, 1), scores), query, Counts(1, 1, 1))["class"].backward()
    assert query.background.item()
    assert scores.grad.sign().flatten().tolist() == [0, 0, 1]  # a negative for the group, and for no class
