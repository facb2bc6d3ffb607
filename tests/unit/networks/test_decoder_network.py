import pytest
import torch
from support.networks import FAKE_BACKBONE, make_spec, make_targets

from kindof import Recipe
from kindof.config.architectures import ARCHITECTURES
from kindof.model.module import Model
from kindof.networks.backbones.features import LEVEL_COUNT, compute_affinities, pack_features
from kindof.networks.build import build_network


@pytest.fixture
def network():
    return build_network(FAKE_BACKBONE, Recipe().changed(queries=64)).eval()


@pytest.fixture
def features():
    torch.manual_seed(0)
    levels = torch.randn(LEVEL_COUNT, 2, 1 + 36, FAKE_BACKBONE.width).unbind()
    return pack_features(levels, torch.randint(256, (2, 84, 84, 3), dtype=torch.uint8), grid_size=6)


@pytest.mark.parametrize("object_counts", [(2, 0), (0, 0)])
def test_decoder_losses_are_finite_on_images_without_objects(object_counts, network, features):
    losses = network.box_decoder.compute_losses(features, [make_targets(count) for count in object_counts])
    assert all(loss.isfinite() for loss in losses.values())
    assert losses["foreground"] > 0
    assert (losses["giou"] > 0) == any(object_counts)


def test_distillation_loss_is_zero_only_for_an_identical_teacher(network, features):
    decoder = network.box_decoder
    targets = [make_targets()] * 2
    teacher = build_network(FAKE_BACKBONE, Recipe().changed(dense={"initial_bias": 1})).box_decoder.eval()
    assert decoder.compute_losses(features, targets, teacher=decoder)["old_boxes"] == 0
    assert decoder.compute_losses(features, targets, teacher=teacher)["old_boxes"] > 0


def test_queries_round_trip_through_the_stored_layout(network, features):
    queries = network(features)
    assert tuple(queries.scores) == network.layout.score_names
    restored = network.layout.unpack_queries(
        queries.boxes, queries.embeddings, queries.stack_scores(), queries.valid
    )
    for name in ("region_embedding", "image_embedding", "scores"):
        torch.testing.assert_close(getattr(restored, name), getattr(queries, name))


def test_one_table_entry_registers_a_network(monkeypatch, features):
    monkeypatch.setitem(ARCHITECTURES, "unrefined", ARCHITECTURES["dino"]._replace(has_refiner=False))
    model = Model.build(make_spec(Recipe().changed(network="unrefined", queries=64))).eval()
    assert "refined_iou" not in model.calibrator.feature_names
    assert model(features).known.shape == (2, 64)


def test_affinities_are_invariant_to_rotating_and_shifting_the_tokens():
    tokens = torch.randn(1, 25, 8)
    rotation = torch.linalg.qr(torch.randn(8, 8)).Q
    affinities = compute_affinities(tokens, 5)
    assert torch.allclose(affinities, compute_affinities(tokens @ rotation + 3, 5), atol=1e-5)
    assert (affinities[0, 0] != 0).sum() == 8 + 3 + 3  # a corner's neighbors inside the grid
