import pytest
import torch
from entmax import sparsemax, sparsemax_loss
from hypothesis import given, strategies as st

from kindof.heads.objectness import compute_softmax_loss, compute_sparsemax_loss, compute_support_scores

LOGITS = st.lists(st.floats(-4, 4, width=32), min_size=3, max_size=12).map(lambda row: torch.tensor([row]))


@given(LOGITS)
def test_loss_with_one_positive_matches_entmax(logits):
    is_positive = (torch.arange(logits.shape[1]) == 1)[None]
    expected = sparsemax_loss(logits, torch.tensor([1])).item()
    assert compute_sparsemax_loss(logits, is_positive, ~is_positive).item() == pytest.approx(
        expected, abs=1e-5
    )


@given(LOGITS)
def test_gradient_is_sparsemax_minus_the_target(logits):
    is_positive = (torch.arange(logits.shape[1]) < 2)[None]
    compute_sparsemax_loss(logits.requires_grad_(), is_positive, ~is_positive).backward()
    assert torch.allclose(logits.grad, sparsemax(logits.detach()) - is_positive / 2, atol=1e-5)


@pytest.mark.parametrize(
    ("compute_loss", "activation"),
    [(compute_sparsemax_loss, sparsemax), (compute_softmax_loss, torch.softmax)],
)
def test_target_is_proportional_to_the_weights(compute_loss, activation):
    logits = torch.tensor([[0.3, 0.1, 0.2]], requires_grad=True)
    weights = torch.tensor([[1, 0.25, 0]])
    compute_loss(logits, weights, weights == 0).backward()
    assert torch.allclose(logits.grad, activation(logits.detach(), 1) - torch.tensor([0.8, 0.2, 0]))


def test_excluded_query_and_image_without_positives_get_no_gradient():
    logits = torch.tensor([[0.0, 0, 9], [1, 2, 3]], requires_grad=True)
    positives = torch.tensor([[1, 0, 0], [0, 0, 0]]).bool()
    negatives = torch.tensor([[0, 1, 0], [1, 1, 1]]).bool()
    compute_sparsemax_loss(logits, positives, negatives).backward()
    assert logits.grad.tolist() == [[-0.5, 0.5, 0], [0, 0, 0]]
    assert compute_sparsemax_loss(logits, logits > 99, logits < 99).item() == 0


def test_queries_outside_the_support_rank_by_distance_from_the_threshold():
    scores = compute_support_scores(torch.tensor([[2, 1.5, 1, -1]]))  # the threshold is 1.25
    assert scores.log()[0].tolist() == pytest.approx([0, 0, -0.25, -2.25])
