import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.mining import BELOW, LEFT, RIGHT, make_image
from support.samples import make_shape_images
from torchvision.ops import box_iou

from kindof import KindofError
from kindof.config.mining import MiningConfig
from kindof.mining import sources
from kindof.networks import Proposals
from kindof.networks.box_ops import compute_centerness
from kindof.system.filesystem import compute_file_digest


def test_centerness_matches_its_formula():
    points = torch.tensor([[0.25, 0.25], [0.1, 0.25], [0.9, 0.25]])
    boxes = torch.tensor([LEFT] * 3)
    assert compute_centerness(points, boxes).tolist() == pytest.approx([1, 0.5, 0])


def test_detector_proposals_are_scored_by_the_named_scores():
    logits = {"iou": torch.tensor([[0.0, 9, 9]]), "unused": torch.full((1, 3), -9.0)}
    valid = torch.tensor([[True, True, False]])
    proposals = Proposals(torch.tensor([[LEFT, RIGHT, BELOW]]), logits, valid, torch.zeros(1, 3).long())
    config = MiningConfig(score_powers={"iou": 2, "absent": 0}, min_score=0, full_confidence_score=0.5)
    scored = sources.score_detector_proposals(proposals, config)
    assert scored.scores.tolist() == pytest.approx([0.25, 1, 0], abs=1e-3)
    assert scored.confidence.tolist() == pytest.approx([0.5, 1, 0])


def test_freesolo_separates_two_identical_objects():
    level = 0.01 * torch.randn(3, 16, 16, generator=torch.Generator().manual_seed(0))
    level[0, :6, :6] = level[0, 8:14, 10:] = 1
    boxes = sources.propose_freesolo(make_image(width=400, height=400), level, MiningConfig()).boxes
    assert box_iou(torch.tensor([[0, 0, 6, 6], [10, 8, 16, 14]]) / 16, boxes).amax(dim=1).tolist() == [1, 1]


def test_selective_search_finds_rectangles_deterministically(tmp_path):
    ((pixels, objects),) = make_shape_images(1, seed=0)
    pixels.save(tmp_path / "a.png")
    image = replace(
        make_image(path=tmp_path / "a.png", width=640, height=480),
        digest=compute_file_digest(tmp_path / "a.png"),
    )
    boxes = sources.propose_selective_search(image, MiningConfig()).boxes
    expected = torch.tensor([box for _, box in objects]) / torch.tensor([160, 120] * 2)
    assert (box_iou(expected, boxes).amax(dim=1) > 0.85).all()
    assert torch.equal(sources.propose_selective_search(image, MiningConfig()).boxes, boxes)


def test_proposal_file_is_matched_by_id_or_file_stem(tmp_path):
    file = tmp_path / "p.json"
    images = [make_image(id="3"), make_image(path=Path("000012.jpg")), make_image(id="9")]
    rows = [(3, [50, 0, 50, 50], -1.0), (3, [0, 0, 5, 5], 2.0), (12, [0, 50, 50, 50], 0.5)]
    file.write_text(json.dumps([dict(zip(("image_id", "bbox", "score"), row, strict=True)) for row in rows]))
    source = sources.read_proposal_file(file, images, MiningConfig())
    assert [source(image).boxes.tolist() for image in images] == [[RIGHT], [BELOW], []]
    with pytest.raises(KindofError, match="no image_id matches a training image"):
        sources.read_proposal_file(file, images[2:], MiningConfig())
    with pytest.raises(KindofError, match="image_id 3 could be"):
        sources.read_proposal_file(file, [*images, make_image(path=Path("3.jpg"))], MiningConfig())
