from dataclasses import replace

import pytest
import torch
from support.networks import BOXES, make_spec, make_targets
from support.recipes import PAPER_RECIPES, make_tiny_recipe
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import box_iou, sigmoid_focal_loss

from kindof import Recipe
from kindof.inference import build_postprocessor
from kindof.model.module import Model
from kindof.networks import Counts
from kindof.networks.build import resolve_backbone
from kindof.networks.papers.deformable_detr import compute_focal_cost
from kindof.networks.papers.faster_rcnn import compute_anchor_losses
from kindof.training.optimizers import build_finetune_plan

KNOWN_BOXES = BOXES[:2]


@pytest.fixture
def build_model(tiny_backbones):
    def build_tiny_model(name, **overrides):
        recipe = make_tiny_recipe(name, tiny_backbones, **overrides)
        spec = make_spec(recipe, resolve_backbone(recipe.backbone, recipe))
        torch.manual_seed(0)
        return spec, Model.build(spec)

    return build_tiny_model


@pytest.mark.parametrize("name", PAPER_RECIPES)
def test_paper_model_overfits_one_image(name, build_model):
    spec, model = build_model(name, dropout=0, rcnn={"width": 64, "pyramid_width": 16})
    assert not any(buffer.requires_grad for buffer in model.buffers())  # the frozen batch norms
    image = torch.full((64, 64, 3), 128, dtype=torch.uint8)
    for (x1, y1, x2, y2), channel in zip((KNOWN_BOXES * 64).int(), (0, 2), strict=True):
        image[y1:y2, x1:x2, channel] = 255
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    for _ in range(90):
        optimizer.zero_grad()
        losses = model.compute_losses([image], [make_targets()], Counts(2, 1, 1))
        sum(spec.recipe.get_loss_weight(key) * loss for key, loss in losses.items()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    outputs = model.eval()(image[None]).map_arrays(lambda tensor: tensor[0].detach().numpy())
    detections = build_postprocessor(spec)(outputs, 1000, 1000, 0)
    for label, box in zip(spec.classes, KNOWN_BOXES * 1000, strict=True):
        top_detection = next(detection for detection in detections if detection.label == label)
        assert box_iou(torch.tensor([top_detection.box]), box[None]) > 0.5


def test_tapm_schedule_matches_the_paper(build_model):
    recipe = Recipe.load("tapm")
    plan = build_finetune_plan(build_model("tapm")[1], recipe, 16_551, recipe.schedule.get_task(0).train)
    assert plan.step_count == 70_000
    rates = [plan.get_learning_rate(step) for step in (0, 46_999, 47_000, 62_000)]
    assert rates == pytest.approx([2e-5, 0.02, 2e-3, 2e-4])


def test_taro_schedule_and_learning_rate_multipliers_match_the_paper(build_model):
    _, model = build_model("taro")
    recipe = Recipe.load("taro").with_epochs(5)
    plan = build_finetune_plan(model, recipe, 320, recipe.schedule.get_task(0).train)
    assert plan.step_count == 50
    assert [plan.get_learning_rate(39), plan.get_learning_rate(40)] == pytest.approx([2e-4, 2e-5])
    groups = plan.optimizers[0].param_groups
    multipliers = {id(parameter): group["lr_multiplier"] for group in groups for parameter in group["params"]}
    expected = {"embedder": None, "stages.0": None, "stages.1": 0.1, "offsets": 0.1, "head.": 1}
    for substring, multiplier in expected.items():
        parameters = [parameter for name, parameter in model.named_parameters() if substring in name]
        assert {multipliers.get(id(parameter)) for parameter in parameters} == {multiplier}


def test_matching_cost_is_the_change_in_focal_loss():
    logits = torch.linspace(-4, 4, 9)
    expected = sigmoid_focal_loss(logits, torch.ones(9)) - sigmoid_focal_loss(logits, torch.zeros(9))
    assert torch.allclose(compute_focal_cost(logits.sigmoid()), expected, atol=1e-5)


def test_anchor_losses_match_torchvision_and_weight_only_objectness():
    torch.manual_seed(0)
    anchors = torch.cat([KNOWN_BOXES + 0.01, torch.rand(254, 2, 2).sort(dim=1).values.flatten(1) * 0.09])
    output = torch.randn(256, 6)
    rpn = RegionProposalNetwork(None, None, 0.7, 0.3, 256, 0.5, {}, {}, 0.7)
    labels, boxes = rpn.assign_targets_to_anchors([anchors], [{"boxes": KNOWN_BOXES}])
    expected, _ = rpn.compute_loss(
        output[:, 4], output[:, :4], labels, rpn.box_coder.encode(boxes, [anchors])
    )
    unweighted = compute_anchor_losses(anchors, output, make_targets(), Recipe().rcnn)
    weighted_targets = replace(make_targets(), weights=torch.tensor([1, 0.0]))
    weighted = compute_anchor_losses(anchors, output, weighted_targets, Recipe().rcnn)
    assert unweighted["anchor_objectness"] == pytest.approx(expected)
    assert weighted["anchor_objectness"] == pytest.approx(expected + output[1, 4].sigmoid().log() / 256)
    assert weighted["anchor_deltas"] == unweighted["anchor_deltas"] > 0
    mined_targets = replace(
        make_targets(), known=torch.tensor([True, False]), weights=torch.tensor([1, 0.02])
    )
    routed = compute_anchor_losses(anchors, output, mined_targets, Recipe().rcnn)
    # Moving a target from 1 to 0.02 adds 0.98 times the logit to a binary cross-entropy.
    assert routed["anchor_objectness"] == pytest.approx(expected + 0.98 * output[1, 4] / 256)


@pytest.mark.parametrize(
    ("name", "loss_name", "expected"), [("taro", "objectness", 1), ("prob", "distance", 11)]
)
def test_only_taro_trains_objectness_at_the_last_layer_alone(
    name, loss_name, expected, build_model, monkeypatch
):
    _, model = build_model(name)
    layer_values = iter([10.0, 1.0])  # of the two decoder layers

    def compute_constant_losses(*_):
        return dict.fromkeys(["class", loss_name], torch.tensor(next(layer_values)))

    monkeypatch.setattr(model.head, "losses", compute_constant_losses)
    losses = model.compute_losses(
        [torch.zeros(64, 64, 3, dtype=torch.uint8)], [make_targets()], Counts(2, 1, 1)
    )
    assert (losses["class"], losses[loss_name]) == (11, expected)
