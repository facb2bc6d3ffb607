import pytest
import torch
import torch.nn.functional as F
from support.transformer import VIT_SPEC, make_transformer_model
from torchvision.ops import box_iou

from kindof.config.transformer import TransformerConfig
from kindof.networks.backbones.tuned_vit import TunedVit
from kindof.networks.build import compute_feature_shape
from kindof.networks.transformer.dense_head import Candidates, select_candidates
from kindof.networks.transformer.query_layer import sample_values


def test_sampling_equals_grid_sample_inside_and_outside_the_image():
    torch.manual_seed(0)
    levels = [torch.randn(2, 32, side, side) for side in (6, 3)]
    points = torch.rand(2, 5, 8, 2, 4, 2) * 1.6 - 0.3
    weights = torch.rand(2, 5, 8, 2, 4)
    expected = 0
    for index, level in enumerate(levels):
        grid = 2 * points[:, :, :, index].transpose(1, 2).flatten(0, 1) - 1
        samples = F.grid_sample(level.unflatten(1, (8, 4)).flatten(0, 1), grid, align_corners=False)
        expected += torch.einsum("bhcqp,bqhp->bqhc", samples.unflatten(0, (2, 8)), weights[:, :, :, index])
    values = torch.cat([level.flatten(2).transpose(1, 2) for level in levels], dim=1)
    torch.testing.assert_close(sample_values(values, points, weights), expected.flatten(2))


def test_duplicate_candidate_is_ranked_last_and_votes_for_the_better_box():
    boxes = torch.tensor([[[0.1, 0.1, 0.5, 0.5], [0.1, 0.1, 0.5, 0.52], [0.6, 0.6, 0.9, 0.9]]])
    index, voted = select_candidates(boxes, torch.tensor([[2.0, 1.0, -3.0]]), 3, TransformerConfig())
    assert index.tolist() == [[0, 2, 1]]
    assert 0.5 < voted[0, 0, 3] < 0.51
    assert box_iou(voted[0, 1:2], boxes[0, 2:]).item() == pytest.approx(1)


def test_both_coarse_candidates_of_a_token_read_its_features():
    values = torch.arange(20.0).view(1, 20, 1)  # a 2 x 2 grid: 16 fine locations and 4 coarse ones
    candidates = Candidates(values, torch.empty(1, 24, 4), torch.empty(1, 24))
    assert candidates.gather_values(torch.tensor([[15, 17, 21]])).flatten().tolist() == [15, 17, 17]


@pytest.mark.parametrize("size", [64, 96, 144])
@torch.no_grad()
def test_image_outputs_are_valid_and_independent_of_the_batch(size):
    model = make_transformer_model().eval()
    for parameter in model.network.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    features = TunedVit(VIT_SPEC)(torch.randint(256, (3, size, size, 3), dtype=torch.uint8))
    assert features.shape[1:] == compute_feature_shape(VIT_SPEC, size)
    outputs = model(features)
    for values in (outputs.boxes, outputs.nodes, outputs.known, outputs.unknown):
        assert ((values >= 0) & (values <= 1)).all()
    for single, batched in zip(model(features[1:2]), outputs, strict=True):
        torch.testing.assert_close(single[0], batched[1], atol=1e-4, rtol=1e-3)
