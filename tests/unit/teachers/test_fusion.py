"""Worked examples of the teachers' boxes and their fusion."""

import pytest
import torch
from support.networks import FAKE_BACKBONE

from kindof.config.teachers import FusionConfig, TeachersConfig
from kindof.networks import Targets
from kindof.taxonomy.wordnet import load_wordnet
from kindof.teachers import TeacherBoxes, Vocabulary
from kindof.teachers.fusion import calibrate_weights, compute_discount, fuse_boxes
from kindof.teachers.proposer import merge_boxes
from kindof.teachers.sam import select_masks
from kindof.teachers.siglip import crop_regions
from kindof.teachers.structures import DetectorBoxes

LEFT, MIDDLE, RIGHT = [0.1, 0.1, 0.3, 0.3], [0.4, 0.4, 0.6, 0.6], [0.7, 0.7, 0.9, 0.9]


def make_labels(*boxes):
    ones = torch.ones(len(boxes))
    return Targets(
        torch.tensor(boxes).reshape(-1, 4), ones.long(), ones.bool(), ones, torch.empty(0, 4), ones
    )


def make_boxes(*boxes, **columns):
    """Return `boxes` with equal cues, except for `columns`."""
    values = dict.fromkeys(TeacherBoxes._fields, torch.full((len(boxes),), 0.5))
    values |= {"boxes": torch.tensor(boxes).reshape(-1, 4), "embeddings": torch.empty(len(boxes), 0)}
    return TeacherBoxes(**values | {name: torch.tensor(column) for name, column in columns.items()})


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([0, 0, 0.5, 0.45], 0),  # the labelled object
        ([0, 0, 0.25, 0.25], 1 - 0.85 * (2.2 * 0.5 - 0.35)),  # a part with half its side
        ([0, 0, 0.05, 0.05], 1),  # a small object in front of it
        (RIGHT, 1),
    ],
)
def test_discount_inside_a_labelled_box(box, expected):
    discount = compute_discount(torch.tensor([box]), torch.tensor([[0, 0, 0.5, 0.5]]), FusionConfig())
    assert discount.item() == pytest.approx(expected)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (10, -3)])
def test_weights_do_not_depend_on_the_scale_of_the_logits(scale, offset):
    logits = scale * torch.tensor([1.0, 0, -1]) + offset
    boxes = torch.tensor([LEFT, MIDDLE, RIGHT])
    (weights,) = calibrate_weights([boxes], [logits], [make_labels()], FusionConfig(boxes_per_image=1))
    torch.testing.assert_close(weights, 0.9 * torch.tensor([1.6, 0, -1.6]).sigmoid())


def test_unlabelled_box_with_the_cues_of_labelled_ones_gets_the_highest_weight():
    image = make_boxes(LEFT, MIDDLE, RIGHT, stability=[0.95, 0.3, 0.95])
    weights = fuse_boxes([image] * 9, [make_labels(LEFT)] * 9, None, FusionConfig(boxes_per_image=0.5))
    labelled, unstable, stable = weights[0].tolist()
    assert labelled == 0
    assert stable > 5 * unstable


def test_detector_ranks_the_boxes_if_there_are_no_labels_to_fit():
    images = [make_boxes(LEFT, RIGHT, detector_score=[0.1, 0.8]), make_boxes()]
    weights, no_weights = fuse_boxes(images, [make_labels()] * 2, None, FusionConfig())
    assert weights[1] > weights[0] > 0
    assert len(no_weights) == 0


def test_merging_gives_sam_the_detector_scores_and_adds_the_boxes_that_it_missed():
    sam = make_boxes(LEFT, MIDDLE, mask_iou=[1.0, 1], stability=[1.0, 1], is_detector_only=[0.0, 0])
    detections = DetectorBoxes(torch.tensor([LEFT, RIGHT]), torch.tensor([0.9, 0.6]))
    merged, masks = merge_boxes(sam, torch.zeros(2, 4, 4), detections, TeachersConfig())
    torch.testing.assert_close(merged.boxes, torch.tensor([LEFT, RIGHT, MIDDLE]))
    assert merged.detector_score.tolist() == pytest.approx([0.9, 0.6, 0])
    assert merged.is_detector_only.tolist() == [0, 1, 0]
    assert (masks[1] > 0).all()


def test_equal_masks_become_one_box_with_their_votes_and_an_empty_mask_is_dropped():
    masks = torch.full((3, 8, 8), -5.0)
    masks[1:, 2:4, 4:8] = 5
    selected, _ = select_masks(masks, torch.tensor([0.99, 0.8, 0.9]), TeachersConfig())
    assert selected.boxes.tolist() == [[0.5, 0.25, 1, 0.5]]
    assert [selected.level.item(), selected.votes.item(), selected.fill.item()] == [2, 2, 1]


def test_crop_shows_its_box_with_less_contrast_outside_the_mask():
    pixels = torch.zeros(32, 32, 3)
    pixels[:16, 16:] = 255
    masks = torch.tensor([20.0, -20])[:, None, None].expand(-1, 8, 8)
    crops = crop_regions(pixels, 1, torch.tensor([[0.6, 0.1, 0.9, 0.4]] * 2), masks, TeachersConfig())
    assert crops.mean(dim=(1, 2, 3)).tolist() == pytest.approx([1, 0.35], abs=0.01)


def test_vocabulary_scores_things_and_stuff():
    vocabulary = Vocabulary(torch.eye(3), torch.tensor([0, 1, 2]), {})
    scores = torch.stack(vocabulary.score_kinds(torch.eye(3)))
    torch.testing.assert_close(scores, torch.tensor([[1.0, 0, 0], [0, 0, 1], [1, 0, 0]]))


def test_shipped_vocabulary_has_unit_embeddings_of_every_kind_and_valid_senses():
    vocabulary = Vocabulary.load(FAKE_BACKBONE, TeachersConfig().vocabulary)
    senses = vocabulary.metadata["senses"].split()
    torch.testing.assert_close(vocabulary.embeddings.norm(dim=1), torch.ones(len(senses)), atol=1e-3, rtol=0)
    assert vocabulary.kinds.unique().tolist() == [0, 1, 2]
    assert [sense for sense in senses if sense not in load_wordnet()] == []
