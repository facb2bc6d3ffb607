import math
from dataclasses import replace

import pytest
import torch
from support.networks import BOXES, make_targets
from support.transformer import VIT_SPEC, make_transformer_model

from kindof.config.transformer import TransformerLossConfig
from kindof.networks.build import compute_feature_shape
from kindof.networks.transformer.losses import compute_candidate_losses, compute_quality_loss
from kindof.networks.transformer.matching import MINED, PaddedTargets, match_queries
from kindof.training.stages.joint import compute_query_losses

CONFIG = TransformerLossConfig()


def compute_losses(model, image_targets, is_complete=True):
    """Return the losses and the decoder's outputs for fixed random features."""
    shape = (len(image_targets), *compute_feature_shape(VIT_SPEC, 96))
    outputs = model.network.decode_features(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    targets = PaddedTargets.from_targets(image_targets)
    targets = targets._replace(is_complete=targets.is_complete & is_complete)
    candidate_losses, _ = compute_candidate_losses(outputs.candidates, targets, CONFIG)
    return candidate_losses | compute_query_losses(model, outputs, targets)[0], outputs


@pytest.mark.parametrize(
    ("weight", "expected"),
    [
        (1.0, -(0.8 * math.log(0.25) + 0.2 * math.log(0.75))),
        (0.0, -0.125 * math.log(0.75)),
        (0.4, -0.4 * (0.8 * math.log(0.25) + 0.2 * math.log(0.75)) - 0.6 * 0.125 * math.log(0.75)),
    ],
)
def test_box_is_a_positive_by_its_weight_and_background_by_the_remainder(weight, expected):
    log_score, log_complement = torch.tensor([0.25, 0.75]).log()
    loss = compute_quality_loss(log_score, log_complement, torch.tensor(0.8), torch.tensor(weight), 1.5)
    assert loss.item() == pytest.approx(expected)


def test_padding_has_weight_zero_and_mined_boxes_have_no_class():
    targets = PaddedTargets.from_targets([make_targets(3), make_targets(1)])
    assert targets.classes.tolist() == [[0, 1, MINED], [0, MINED, MINED]]
    assert targets.weights.tolist() == [[1, 1, 0.5], [1, 0, 0]]


def test_each_object_has_one_positive_query_among_those_that_started_on_it():
    input_boxes = torch.stack([BOXES[0] + 0.03, BOXES[0], BOXES[1] + 0.1, BOXES[2]])[None]
    boxes = torch.stack([BOXES[0] + 0.03, BOXES[0], BOXES[1] + 0.1, BOXES[1]])[None]  # the last one drifted
    targets = PaddedTargets.from_targets([make_targets(2)])
    matches = match_queries(input_boxes, boxes, torch.zeros(1, 4), torch.zeros(1, 4, 2), targets, CONFIG)
    assert matches.query_index.tolist() == [[1, 2]]
    assert matches.is_positive.tolist() == [[False, True, True, False]]


@pytest.mark.parametrize("counts", [(0, 0), (3, 0), (1, 2)])
def test_losses_and_gradients_are_finite(counts):
    model = make_transformer_model()
    image_targets = [*map(make_targets, counts), make_targets(0, labelled=(False, False))]
    total = sum(compute_losses(model, image_targets)[0].values())
    total.backward()
    assert total.isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in model.network.parameters())


def test_ignore_region_has_no_negatives():
    model = make_transformer_model()
    names = ("candidate_score", "query_score", "detection", "rejection")
    background, _ = compute_losses(model, [make_targets(0)])
    ignored, _ = compute_losses(model, [replace(make_targets(0), ignore=torch.tensor([[-9.0, -9, 9, 9]]))])
    assert all(background[name] > 0 for name in names)
    assert all(ignored[name] == 0 for name in names)


def test_unmined_image_has_negatives_of_the_classes_but_none_of_objectness():
    model = make_transformer_model()
    complete, _ = compute_losses(model, [make_targets(0)])
    incomplete, _ = compute_losses(model, [make_targets(0)], is_complete=False)
    assert incomplete["candidate_score"] == incomplete["query_score"] == 0
    assert incomplete["detection"] == complete["detection"] > 0


def test_duplicate_of_a_label_is_a_negative_in_an_unmined_image():
    targets = PaddedTargets.from_targets(
        [replace(make_targets(1), boxes=torch.tensor([[0, 0, 0.5, 0.5]]))] * 2
    )
    targets = targets._replace(is_complete=torch.tensor([True, False]))
    boxes = torch.tensor([[0, 0, 0.5, 0.25], [0, 0, 0.25, 0.25], [0.6, 0.6, 1, 1]])  # IoU 0.5, 0.25 and 0
    assert targets.can_be_negative(boxes.expand(2, 3, 4), 0.3).tolist() == [[True] * 3, [True, False, False]]


def test_class_that_an_image_does_not_label_has_no_negatives():
    model = make_transformer_model()
    sum(compute_losses(model, [make_targets(0, labelled=(True, False))])[0].values()).backward()
    labelled_gradient, unlabelled_gradient = model.head.classifier.output.bias.grad[:2]
    assert labelled_gradient > 0
    assert unlabelled_gradient == 0
