from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support.samples import write_coco

import kindof
from kindof.cli import run_command
from kindof.semantics import find_text_embedding, siglip


@pytest.fixture
def data(tmp_path):
    """Six images, each with a small crane and a larger one, whose side length grows from 20 to 70."""
    objects = [[("crane", (0, 0, side, side)), ("crane", (80, 80, 90, 90))] for side in range(20, 80, 10)]
    images = [(Image.new("RGB", (100, 100)), annotations) for annotations in objects]
    return write_coco(tmp_path / "train", images, ["crane", "bat"])


@pytest.mark.parametrize(("noun", "root"), [("heron", "animal"), ("hoist", "equipment")])
def test_build_selects_the_sense_that_the_images_show(data, tmp_path, monkeypatch, noun, root):
    embedding = 0.15 * find_text_embedding(noun)
    monkeypatch.setattr(siglip, "embed_images", lambda crops, purpose: [embedding] * len(crops))
    monkeypatch.setattr(siglip, "is_siglip_available", lambda: True)
    assert run_command(["taxonomy", "build", str(data), "--out", str(tmp_path / "t.yaml"), "--yes"]) == 0
    assert kindof.Taxonomy.load(tmp_path / "t.yaml").path("crane")[0] == root


def test_without_siglip_the_best_query_embeds_each_large_box(data, monkeypatch):
    boxes = np.array([[0, 0, 0.7, 0.7], [0, 0, 0.5, 0.5], [0.8, 0.8, 0.9, 0.9]])
    image = SimpleNamespace(width=100, height=100, outputs=SimpleNamespace(boxes=boxes, semantics=np.eye(3)))
    monkeypatch.setattr(siglip, "is_siglip_available", lambda: False)
    detectors_by_threads = {2: SimpleNamespace(run_model=lambda path: image)}
    monkeypatch.setattr(kindof.Detector, "load", lambda _, threads: detectors_by_threads[threads])
    (data / "5.png").unlink()
    embeddings = kindof.embed_classes(data, ["Crane", "bat"], threads=2)
    assert list(embeddings) == ["Crane"]
    assert embeddings["Crane"].argmax(axis=1).tolist() == [0, 1, 1]  # side lengths 60, 50 and 40
