import math
from dataclasses import replace

import pytest
import torch
from torchvision.ops import sigmoid_focal_loss

from kindof import Recipe
from kindof.heads import FlatHead, HeadOutput, Layout, ProbHead, QueryTargets, TaroHead
from kindof.heads.calibrator import Calibrator
from kindof.networks import Counts, QueryLayout

LAYOUT = Layout(width=4, priors=0, classes=2, parents=[2, 3, -1, -1])  # cat, car, animal, vehicle
UNIT_COUNTS = Counts(1, 1, 1)


def make_mask(*rows):
    return torch.tensor(rows, dtype=torch.bool)


def make_query_targets(labelled=(1, 1)):
    """Return four queries: of the second class, mined, background and ignored."""
    return QueryTargets(
        matched=make_mask([1, 1, 0, 0]),
        known=make_mask([1, 0, 0, 0]),
        classes=torch.tensor([[1, 0, 0, 0]]),
        weights=torch.tensor([[1, 0.5, 1, 1]]),
        background=make_mask([0, 0, 1, 0]),
        empty=make_mask([0, 0, 0, 0]),
        labelled=make_mask(labelled),
    )


@pytest.mark.parametrize(
    ("kind", "labelled", "update_signs"),
    [
        ("known", [1, 1], [1, -1, 1, -1]),
        ("background", [1, 1], [-1, -1, 0, 0]),
        ("empty", [1, 1], [-1, -1, -1, -1]),
        ("background", [1, 0], [-1, 0, 0, 0]),
        ("empty", [1, 0], [-1, 0, -1, 0]),
        ("ignored", [1, 1], [0, 0, 0, 0]),
        ("mined", [1, 1], [-1, -1, 0, 0]),
        ("mined", [0, 0], [0, 0, 0, 0]),
    ],
)
def test_taro_gradient_signs_for_each_kind_of_query(kind, labelled, update_signs):
    log_scores = torch.full((1, 1, 4), math.log(0.5), requires_grad=True)
    targets = QueryTargets(
        matched=make_mask([kind in ("known", "mined")]),
        known=make_mask([kind == "known"]),
        classes=torch.tensor([[0]]),
        weights=torch.ones(1, 1),
        background=make_mask([kind in ("background", "empty")]),
        empty=make_mask([kind == "empty"]),
        labelled=make_mask(labelled),
    )
    head = TaroHead(LAYOUT, Recipe().changed(head_options={"open_set_margin": 0.2}))
    losses = head.losses(HeadOutput(torch.zeros(1, 1), log_scores), targets, UNIT_COUNTS)
    expected_open_set_loss = (0.5 - 0.2) ** 2 if kind == "mined" and any(labelled) else 0
    assert losses["open_set"].item() == pytest.approx(expected_open_set_loss)
    (losses["class"] + losses["open_set"]).backward()
    assert (-log_scores.grad.sign()).flatten().tolist() == update_signs


def test_taro_class_loss_has_the_alpha_of_the_focal_matcher():
    logits = torch.linspace(-2, 2, 16).view(1, 4, 4)
    output = HeadOutput(torch.zeros(1, 4), logits.sigmoid().log())
    for name, alpha in {"taro": 0.25, "strict": -1}.items():  # torchvision ignores a negative alpha
        known = sigmoid_focal_loss(logits[0, 0], torch.tensor([0.0, 1, 0, 1]), alpha)
        negatives = sigmoid_focal_loss(logits[0, 1:3, :2], torch.zeros(2, 2), alpha)
        loss = TaroHead(LAYOUT, Recipe.load(name)).losses(output, make_query_targets(), UNIT_COUNTS)["class"]
        assert loss.item() == pytest.approx((known.sum() + negatives.sum()).item(), rel=1e-4)


def test_flat_head_routes_a_weak_mined_box_to_background():
    logits = torch.zeros(1, 4, 4, requires_grad=True)  # two classes, unknown and background
    log_p = logits.log_softmax(dim=-1)
    targets = replace(make_query_targets(), weights=torch.tensor([[1, 0.02, 1, 1]]))
    output = HeadOutput(-log_p[..., 3], log_p[..., :2], log_p[..., 2])
    FlatHead(LAYOUT, Recipe.load("tapm")).losses(output, targets, UNIT_COUNTS)["class"].backward()
    # The gradient of a cross-entropy is the prediction minus the target, here over three queries.
    assert (3 * logits.grad[0, 1]).tolist() == pytest.approx([0.25, 0.25, 0.25 - 0.02, 0.25 - 0.98])


@pytest.mark.parametrize("activation", ["sparsemax", "softmax"])
def test_taro_objectness_scales_a_lone_mined_box_by_its_soft_label(activation):
    recipe = Recipe().changed(mining={"soft_labels": "tail"}, taro={"objectness": activation})
    targets = replace(make_query_targets(), matched=make_mask([0, 1, 0, 0]), known=make_mask([0, 0, 0, 0]))
    targets = replace(targets, weights=torch.tensor([[1, 0.02, 1, 1]]))
    output = HeadOutput(torch.zeros(1, 4, requires_grad=True), -torch.ones(1, 4, 4))
    TaroHead(LAYOUT, recipe).losses(output, targets, UNIT_COUNTS)["objectness"].backward()
    assert output.objectness.grad[0].tolist() == pytest.approx([0, 0.02 * (0.5 - 1), 0.02 * 0.5, 0])


def test_prob_losses_and_scores_match_the_paper():
    torch.manual_seed(0)
    head = ProbHead(LAYOUT, Recipe.load("prob"))
    hidden = torch.randn(1, 4, 4)
    output = head.classify(hidden, hidden[..., :0])
    losses = head.losses(output, make_query_targets(), UNIT_COUNTS)
    distance = ((hidden[0] - hidden[0].mean(0)) ** 2 / (hidden[0].var(0, correction=0) + 1e-5)).sum(dim=1)
    logits = torch.cat([head.classifier(hidden[0]), head.unknown(hidden[0])], dim=1)
    focal_loss = sigmoid_focal_loss(logits[:3], torch.tensor([[0.0, 1, 0], [0, 0, 1], [0, 0, 1]]))
    assert torch.isclose(losses["class"], (focal_loss * torch.tensor([1, 1, 0.1])).sum(), rtol=1e-4)
    assert torch.isclose(
        losses["distance"], distance[:2].clamp(min=-4 * math.log(0.9)) @ torch.tensor([1, 0.5])
    )
    ranking = head.rank(output)
    expected = (-1.3 * distance / 4).exp()[:, None] * logits.sigmoid()
    assert torch.allclose(torch.cat([ranking.nodes[0], ranking.unknown.T], dim=1), expected)


def test_flat_head_losses_and_scores_match_mepu():
    head = FlatHead(LAYOUT, Recipe.load("tapm"))
    p = torch.tensor(
        [[[0.1, 0.7, 0.05, 0.15], [0.3, 0.1, 0.4, 0.2], [0.1, 0.2, 0.15, 0.55], [0.1, 0.1, 0.5, 0.3]]]
    )
    output = HeadOutput(-p[..., 3].log(), p[..., :2].log(), p[..., 2].log())
    # If the first class is not labelled, its probability is added to unknown and to background.
    cases = {(1, 1): (0.7, 0.4, 0.2, 0.55), (0, 1): (0.7, 0.7, 0.5, 0.65)}
    for labelled, probabilities in cases.items():
        known, mined_unknown, mined_background, background = map(math.log, probabilities)
        expected = -(known + 0.5 * mined_unknown + 0.5 * mined_background + background) / 3
        loss = head.losses(output, make_query_targets(labelled), UNIT_COUNTS)["class"]
        assert loss.item() == pytest.approx(expected)
    ranking = head.rank(output)
    assert ranking.known[0].tolist() == pytest.approx([0.7, 0, 0, 0])
    assert ranking.unknown[0].tolist() == pytest.approx([0.25, 0.94, 0.75, 0.95])
    assert head.add_group_scores(p[..., :2])[0, 0].tolist() == pytest.approx([0.1, 0.7, 0.1, 0.7])


@pytest.mark.parametrize("score_names", [("iou", "foreground"), ("foreground", "iou")])
def test_calibrator_weights_apply_by_feature_name(score_names):
    logits = {"iou": 1.0, "foreground": -2.0}
    scores = torch.tensor([[[logits[name] for name in score_names]]])
    boxes = torch.tensor([[[0.1, 0.1, 0.5, 0.5]]])
    queries = QueryLayout(score_names, 4).unpack_queries(boxes, torch.zeros(1, 1, 4), scores, make_mask([1]))
    calibrator = Calibrator(score_names, [0, 0], Recipe().calibrator)
    calibrator.set_weights({"foreground": 1, "bias": 0.5}, {"iou": 2})
    ranking = calibrator(queries, HeadOutput(torch.zeros(1, 1), -torch.ones(1, 1, 4)))
    assert [ranking.known.logit().item(), ranking.unknown.logit().item()] == pytest.approx(
        [-1.5, 2], abs=1e-5
    )
