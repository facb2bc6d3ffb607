import math
from dataclasses import replace

import pytest
import torch
from support.mining import BELOW, LEFT, RIGHT, TAPM, make_image, make_proposals, make_targets

from kindof import KindofError, Recipe
from kindof.config.decoders import DenseDecoderConfig
from kindof.config.mining import MiningConfig
from kindof.heads import QueryTargets
from kindof.mining import MinedBoxes, selection
from kindof.mining.report import compute_error_rates
from kindof.networks import Assignment
from kindof.networks.decoders.dense_losses import Candidates, compute_candidate_losses


def test_known_objects_parts_groups_and_duplicates_are_rejected():
    part = [0.1, 0.1, 0.2, 0.2]
    group = [0, 0, 1, 1]
    duplicate = [0.55, 0, 1, 0.5]
    boxes, _ = selection.filter_proposals(
        make_proposals(LEFT, part, group, RIGHT, duplicate),
        make_targets(LEFT),
        torch.zeros(2),
        MiningConfig(),
    )
    assert boxes.tolist() == [RIGHT]
    boxes, _ = selection.filter_proposals(
        make_proposals(part, RIGHT, BELOW), make_targets(LEFT), torch.ones(2), MiningConfig(per_image=2)
    )
    assert torch.equal(boxes, torch.tensor([part, RIGHT]))


def test_class_that_contains_other_objects_has_full_support():
    image = make_targets(LEFT, [0.1, 0.1, 0.2, 0.2], classes=[1, 0])
    assert selection.compute_class_support([image], MiningConfig()).tolist() == [0, 1]


def test_soft_labels_and_error_rates_match_their_formulas():
    columns = [0, 0, 0], [LEFT, RIGHT, BELOW], [True, False, False], [1.0] * 3, [0.0] * 3
    novelty_scores = {"knownness": [0.9, 0.5, 0.2], "tail": [0, 0.8, 0.5], "alignment": [1, 0.5, 0.8]}
    mined = MinedBoxes(*map(torch.tensor, (*columns, *novelty_scores.values())))
    (image,) = selection.build_targets(mined, [make_image()], TAPM)
    assert image.known.tolist() == [True, False, False]
    assert image.weights.tolist() == pytest.approx([1, 1, (0.5 * 0.2 * 0.8) / (0.8 * 0.5 * 0.5)])
    rates = compute_error_rates(mined.tail, mined.known, ~mined.known, 0.6)
    assert rates == {"threshold": 0.6, "fka": 50, "kor": 0}


def test_self_training_adds_the_most_confident_fraction():
    images = [make_image() for _ in range(10)]
    config = MiningConfig(self_training_fraction=0.3)
    previous = selection.select_boxes(images, lambda _: make_proposals(RIGHT), config)

    def propose_boxes(image):
        return make_proposals(RIGHT, BELOW)._replace(confidence=torch.full((2,), images.index(image) / 10))

    mined = selection.add_self_training_boxes(previous, images, propose_boxes, config)
    assert [image.boxes.tolist() for image in selection.build_targets(mined, images, config)] == [
        [LEFT, RIGHT]
    ] * 7 + [[LEFT, RIGHT, BELOW]] * 3


def test_unlabelled_image_has_no_background():
    image = make_targets(RIGHT, known=False, labelled=False)
    logits = torch.full((3, 1, 48), -1.0, requires_grad=True)
    candidates = Candidates(torch.tensor(RIGHT).expand(1, 48, 4), *logits)
    losses = compute_candidate_losses(candidates, [image], DenseDecoderConfig())
    sum(losses.values()).backward()
    _, foreground, objectness = logits.grad
    assert (foreground == 0).all()
    assert objectness.max() == 0 > objectness.min()  # the gradient only raises it
    all_true = torch.ones(1, 5, dtype=torch.bool)
    queries = QueryTargets.from_assignment([image], Assignment(torch.full((1, 5), -1), all_true, all_true))
    assert not (queries.background | queries.empty).any()


def test_dense_decoder_routes_a_weak_mined_box_to_background():
    image = replace(make_targets(RIGHT, known=False), weights=torch.tensor([0.02]))
    gradients = {}
    for route_mined in (False, True):
        logits = torch.zeros(3, 1, 48, requires_grad=True)
        candidates = Candidates(torch.tensor(RIGHT).expand(1, 48, 4), *logits)
        compute_candidate_losses(candidates, [image], DenseDecoderConfig(), route_mined)["thing"].backward()
        gradients[route_mined] = logits.grad[2, 0]
    difference = gradients[True] - gradients[False]
    is_positive = difference != 0
    assert gradients[False][is_positive].max() < 0 < gradients[True][is_positive].min()
    # At a logit of 0, the derivative of a negative's focal loss -p ** 2 * log(1 - p) is 1/8 + log(2) / 4.
    expected = 0.98 * DenseDecoderConfig().background_weight * (1 / 8 + math.log(2) / 4)
    assert difference[is_positive].unique().item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("minning: {}", "minning: Extra inputs"),
        ("loss_weights: {box: 1}", "no loss 'box'"),
        ("- a", "a recipe must be a mapping"),
    ],
)
def test_invalid_recipe_error_names_the_cause(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(KindofError, match=message):
        Recipe.load(tmp_path / "recipe.yaml")
