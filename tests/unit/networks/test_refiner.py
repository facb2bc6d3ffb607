import torch
from support.refiner import TOKEN_SHAPE, pack_image

from kindof import Recipe
from kindof.networks.backbones.features import LEVEL_COUNT, Features
from kindof.networks.decoders.refiner import Refiner, RefinerWindows, compute_window_features

BOX = torch.tensor([[0.2, 0.3, 0.55, 0.8]])
CONFIG = Recipe().refiner


def compute_features(pixels, tokens, boxes):
    return compute_window_features(Features(pack_image(pixels, tokens)[None]), boxes, CONFIG)


def test_flipping_or_transposing_a_window_equals_doing_so_to_the_image():
    torch.manual_seed(0)
    pixels = torch.randint(256, (112, 112, 3))
    tokens = torch.randn(TOKEN_SHAPE)
    windows = RefinerWindows(compute_features(pixels, tokens, BOX), BOX, BOX)
    for transformed, transform in [
        (windows.flip_horizontally(), lambda x: x.flip(1)),
        (windows.swap_axes(), lambda x: x.transpose(0, 1)),
    ]:
        expected = compute_features(transform(pixels), transform(tokens), transformed.boxes)
        assert torch.allclose(transformed.features, expected, atol=1e-3)


def test_window_features_are_invariant_to_rotating_and_shifting_the_tokens():
    torch.manual_seed(0)
    pixels = torch.randint(256, (112, 112, 3))
    tokens = torch.randn(TOKEN_SHAPE)
    rotation = torch.linalg.qr(torch.randn(8, 8)).Q
    rotated = (tokens.unflatten(2, (LEVEL_COUNT, 8)) @ rotation + 3).flatten(2)
    expected = compute_features(pixels, tokens, BOX)
    assert torch.allclose(compute_features(pixels, rotated, BOX), expected, atol=1e-4)


def test_degenerate_boxes_on_a_blank_image_give_finite_outputs():
    boxes = torch.tensor([[0, 0, 0, 0], [1, 0.5, 1, 0.9], [0, 0, 1, 1]])
    refined_boxes, iou_logits = Refiner(CONFIG)(
        compute_features(torch.zeros(112, 112, 3), None, boxes), boxes
    )
    assert torch.allclose(refined_boxes, boxes, atol=2e-3)
    assert iou_logits.isfinite().all()
