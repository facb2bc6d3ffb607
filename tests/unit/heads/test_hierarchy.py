import pytest
import torch
from hypothesis import given, strategies as st
from torchvision.ops import sigmoid_focal_loss

from kindof import Recipe
from kindof.heads.hierarchy import (
    HierarchicalClassifier,
    apply_hierarchy_aware_activation,
    compute_focal_loss,
)
from kindof.heads.objectness import relabel_queries


def test_child_is_coupled_to_the_raw_score_of_its_parent():
    scores = torch.tensor([0.8, 0.5, 0.9])  # a class, its group and the root
    parents = torch.tensor([1, 2, -1])
    coupled = apply_hierarchy_aware_activation(scores.logit(), parents, torch.tensor([2.0, 1, 5])).exp()
    assert coupled.tolist() == pytest.approx([0.8 * 0.5**2, 0.5 * 0.9, 0.9])


def test_coupling_strength_starts_at_one_and_has_a_gradient():
    classifier = HierarchicalClassifier(4, [1, -1], Recipe().taro)
    assert torch.nn.functional.softplus(classifier.strength).tolist() == pytest.approx([1, 1])
    classifier(torch.ones(4)).sum().backward()
    assert (classifier.strength.grad != 0).tolist() == [True, False]


@given(st.lists(st.floats(-4, 4, width=32), min_size=3, max_size=12).map(torch.tensor))
def test_focal_loss_matches_torchvision(logits):
    is_positive = torch.arange(len(logits)) % 2 == 0
    expected = sigmoid_focal_loss(logits, is_positive.float(), alpha=-1)
    assert torch.allclose(compute_focal_loss(logits.sigmoid().log(), is_positive), expected, atol=1e-3)


def test_relabelling_selects_unmatched_queries_above_the_weakest_match():
    group_scores = torch.tensor([[[0.9, 0.1], [0.2, 0.6], [0.7, 0.1], [0.5, 0.5]]] * 2)
    is_matched = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0]]).bool()
    assert relabel_queries(group_scores, is_matched, ~is_matched).tolist() == [[0, 0, 1, 0], [0, 0, 0, 0]]
