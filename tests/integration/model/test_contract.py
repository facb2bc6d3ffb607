"""The contract that every network meets with every head."""

import pytest
import torch
from cosine_head import CosineHead
from support.networks import make_spec, make_targets
from support.recipes import make_tiny_recipe

from kindof.config import ModelSpec
from kindof.inference import build_postprocessor
from kindof.model.module import Model
from kindof.networks import Counts
from kindof.networks.build import build_backbone, resolve_backbone

RECIPES = {
    "frozen DINOv2": "strict",
    "DINOv2": "unfrozen",
    "Deformable DETR": "taro",
    "Faster R-CNN": "tapm",
}
HEAD_CLASSES = {"taro": None, "prob": None, "flat": None, "cosine_head:CosineHead": CosineHead}


@pytest.fixture(scope="module", params=RECIPES)
def network_setup(request, tiny_backbones):
    recipe = make_tiny_recipe(RECIPES[request.param], tiny_backbones, dropout=0)
    backbone = resolve_backbone(recipe.backbone, recipe)
    shape = (3, recipe.size, 128 if backbone.resnet else recipe.size, 3)
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return recipe, backbone, build_backbone(backbone)(pixels) if recipe.has_frozen_features else pixels


def accumulate_gradients(model, inputs, targets):
    counts = Counts.from_masks([image.known for image in targets], [image.weights > 0 for image in targets])
    losses = model.train().compute_losses(inputs, targets, counts)
    sum(losses.values()).backward()
    return losses


@pytest.mark.parametrize("head", HEAD_CLASSES)
def test_model_trains_predicts_and_reloads(head, network_setup, tmp_path):
    recipe, backbone, inputs = network_setup
    spec = make_spec(recipe.changed(head=head, selection={"known_cut": 0, "unknown_cut": 0}), backbone)
    torch.manual_seed(0)
    model = Model.build(spec, HEAD_CLASSES[head])

    # Empty and unlabelled images give finite losses and gradients.
    mixed_batch = [make_targets(3), make_targets(0), make_targets(0, labelled=(False, False))]
    for targets in ([make_targets(0)] * 3, mixed_batch):
        assert all(loss.isfinite() for loss in accumulate_gradients(model, inputs, targets).values())
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    assert all(p.grad.any() for name, p in model.head.classifier.named_parameters() if "weight" in name)
    torch.optim.SGD(model.parameters(), 1e-3).step()

    with torch.no_grad():
        outputs = model.eval()(inputs)
        assert outputs.nodes.shape == (3, spec.recipe.queries, 4)
        assert outputs.embeddings.shape[-1] == model.network.layout.embedding_width
        for scores in (outputs.nodes, outputs.known, outputs.unknown):
            assert ((scores >= 0) & (scores <= 1)).all()
        # An image's outputs do not depend on the rest of its batch.
        for single, batched in zip(model(inputs[1:2]), outputs, strict=True):
            torch.testing.assert_close(single[0], batched[1], atol=1e-4, rtol=1e-3)
        spec.save(tmp_path)
        model.save(tmp_path, half_precision=False)
        loaded = Model.load(tmp_path, ModelSpec.load(tmp_path), head_class=HEAD_CLASSES[head])
        assert all(map(torch.equal, loaded(inputs), outputs))

    detections = build_postprocessor(spec)(outputs.map_arrays(lambda tensor: tensor[0].numpy()), 200, 100, 0)
    assert 0 < len(detections) <= 100
    scores = [detection.score for detection in detections]
    assert scores == sorted(scores, reverse=True)
    assert all(0 <= d.box[0] < d.box[2] <= 200 and 0 <= d.box[1] < d.box[3] <= 100 for d in detections)
