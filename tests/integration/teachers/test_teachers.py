"""Loading and caching, with tiny random teachers."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from support.networks import FAKE_BACKBONE
from support.samples import make_shape_images

from kindof import KindofError
from kindof.config.teachers import TeachersConfig
from kindof.system.filesystem import compute_file_digest
from kindof.teachers import Teachers, loading
from kindof.teachers.siglip import Siglip
from kindof.teachers.structures import DetectorBoxes


def load_teachers(settings):
    return Teachers(TeachersConfig(**settings), FAKE_BACKBONE, torch.device("cpu"))


def test_cached_outputs_are_equal_and_depend_on_the_settings(tiny_teachers, tmp_path):
    path = tmp_path / "image.png"
    make_shape_images(1, seed=5)[0][0].save(path)
    detections = DetectorBoxes(torch.tensor([[0.1, 0.2, 0.3, 0.4]]), torch.tensor([0.9]))
    arguments = [path], [compute_file_digest(path)], [detections]
    teachers = load_teachers(tiny_teachers)
    (expected,) = teachers.propose_boxes(*arguments)
    assert not expected.is_detector_only.all()
    assert expected.embeddings.float().norm(dim=1).tolist() == pytest.approx(
        [1] * len(expected.boxes), abs=0.01
    )
    path.unlink()
    torch.testing.assert_close(teachers.propose_boxes(*arguments)[0], expected, rtol=0, atol=0)
    with pytest.raises(KindofError, match=r"image\.png"):
        load_teachers(tiny_teachers | {"siglip": "none"}).propose_boxes(*arguments)


def test_without_sam_the_given_boxes_are_embedded_at_full_contrast(tiny_teachers, tmp_path):
    path = tmp_path / "image.png"
    Image.new("RGB", (80, 60), (255, 0, 255)).save(path)
    boxes = torch.tensor([[0.1, 0.1, 0.3, 0.3], [0.4, 0.4, 0.6, 0.6]])
    detections = [DetectorBoxes(boxes, torch.ones(2)), DetectorBoxes(boxes[:0], torch.ones(0))]
    config = TeachersConfig(**tiny_teachers | {"sam": "./missing"})
    teachers = Teachers(config, FAKE_BACKBONE, torch.device("cpu"), use_sam=False)
    result, empty = teachers.propose_boxes([path] * 2, [compute_file_digest(path)] * 2, detections)
    crops = torch.tensor([1.0, -1, 1])[:, None, None].expand(2, 3, config.crop_size, config.crop_size)
    expected = Siglip(Path(config.siglip), torch.device("cpu"), torch.float32).embed_crops(crops)
    assert torch.equal(result.boxes, boxes)
    torch.testing.assert_close(result.embeddings.float(), expected, rtol=0, atol=1e-3)
    assert empty.embeddings.shape == (0, expected.shape[1])


def test_teacher_that_cannot_be_downloaded_is_reported(tiny_teachers, monkeypatch):
    def fail_download(*_, **__):
        raise ConnectionError("offline")

    monkeypatch.setattr(loading, "snapshot_download", fail_download)
    with pytest.raises(KindofError, match=r"teacher 'owner/sam'.*cannot be downloaded.*--proposals detector"):
        load_teachers(tiny_teachers | {"sam": "owner/sam@" + "0" * 40})


@pytest.mark.parametrize(
    ("key", "other_key", "message"),
    [("sam", "siglip", "is not a SAM 2"), ("vocabulary", "sam", "is not a model")],
)
def test_wrong_directory_is_reported(tiny_teachers, key, other_key, message):
    with pytest.raises(KindofError, match=message):
        load_teachers(tiny_teachers | {key: tiny_teachers[other_key]})
