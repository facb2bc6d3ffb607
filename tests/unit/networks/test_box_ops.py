import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, strategies as st
from support.strategies import BOX_ARRAYS, HEIGHT, WIDTH

from kindof.networks.box_ops import compute_overlaps, compute_pooling_weights, match_hungarian
from kindof.portable.box_ops import box_iou


@given(BOX_ARRAYS, BOX_ARRAYS)
def test_pytorch_and_numpy_iou_match_torchvision(first, second):
    expected = torchvision.ops.box_iou(torch.tensor(first), torch.tensor(second)).numpy()
    assert compute_overlaps(torch.tensor(first), torch.tensor(second)).iou.numpy() == pytest.approx(expected)
    assert box_iou(first, second) == pytest.approx(expected)


@given(BOX_ARRAYS, BOX_ARRAYS, st.floats(0.01, 100), st.integers(-999, 999))
def test_iou_is_symmetric_and_invariant_to_scale_and_shift(first, second, scale, shift):
    iou = box_iou(first, second)
    assert 0 <= iou.min() <= iou.max() <= 1
    assert (box_iou(first, first).diagonal() == 1).all()
    assert pytest.approx(iou, abs=1e-6) == box_iou(second * scale + shift, first * scale + shift).T


def test_hungarian_matching_is_not_greedy():
    assert match_hungarian(torch.tensor([[1.0, 2], [2, 9], [9, 9]])).tolist() == [1, 0, -1]


@pytest.mark.parametrize(
    ("box", "expected"), [([0.25, 0, 1, 0.5], [1 / 3, 2 / 3, 0, 0]), ([0.7, 0.7, 0.7, 0.7], [0, 0, 0, 1])]
)
def test_pooling_weight_is_the_fraction_of_the_box_on_each_token(box, expected):
    assert compute_pooling_weights(torch.tensor(box), 2).tolist() == pytest.approx(expected)


@given(BOX_ARRAYS, st.integers(3, 9))
def test_pooling_weights_sum_to_one_over_the_overlapped_tokens(pixel_boxes, grid_size):
    boxes = pixel_boxes / [WIDTH, HEIGHT, WIDTH, HEIGHT]
    weights = compute_pooling_weights(torch.tensor(boxes), grid_size).numpy()
    tokens = np.array([[x - 0.01, y - 0.01, x + 1.01, y + 1.01] for y, x in np.ndindex(grid_size, grid_size)])
    assert weights.sum(axis=1) == pytest.approx(1)
    assert not weights[box_iou(boxes * grid_size, tokens) == 0].any()
