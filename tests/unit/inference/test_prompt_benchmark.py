"""`benchmarks.prompts` on two identical images, whose figures can be worked out by hand."""

import pytest
from PIL import Image
from support.postprocessing import LEFT, RIGHT
from support.samples import write_coco
from support.semantics import SEMANTIC_SPEC, FixedDetector, make_dog, make_semantics, make_unknown

from benchmarks import prompts
from kindof import Detector
from kindof.semantics import siglip

OBJECTS = [("zebra", (20, 20, 80, 80)), ("dog", (120, 20, 180, 80))]


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The detector finds both objects, and an apple that is not there. Crops all show the sky."""
    queries = make_unknown(LEFT, zebra=1), make_dog(RIGHT, dog=1), make_unknown((0.45, 0, 0.55, 0.2), apple=1)

    def load_detector(model, taxonomy=None):
        examples = [make_unknown((0.1, 0.2, 0.6, 0.8), zebra=1)]
        return FixedDetector(*queries, spec=SEMANTIC_SPEC, taxonomy=taxonomy, example_queries=examples)

    monkeypatch.setattr(Detector, "load", load_detector)
    monkeypatch.setattr(siglip, "embed_images", lambda crops, _: [make_semantics(sky=1)] * len(crops))
    for split in ("train", "test"):
        images = [(Image.new("RGB", (200, 100)), OBJECTS)] * 2
        write_coco(tmp_path / split, images, ["dog", "zebra", "apple", "penguin"])
    return tmp_path


def test_accuracy_table_has_the_worked_figures(data, capsys):
    for _ in range(2):  # the second run reads the cache
        prompts.measure_accuracy(data, examples=data, crops=3, cache=data / "cache")
        lines = capsys.readouterr().out.splitlines()
        assert "| text | 100.0 | 100.0 | 50.0 | 100.0 |" in lines
        assert "| examples | 100.0 | 100.0 | 100.0 | 100.0 |" in lines
        assert lines[-3].startswith("| text, on crops |") and lines[-3].endswith("| 100.0 |  | 0.0 |")
        assert lines[-1].endswith("on 50.0% of images.")


def test_naming_table_has_the_worked_figures(data, capsys):
    prompts.measure_naming(data)
    lines = capsys.readouterr().out.splitlines()
    assert "| names alone | 100.0 | 100.0 | 100.0 | 100.0 | 100.0 |" in lines
    assert lines[-1].endswith("Of 2 objects of the class zebra: {'unknown animal': 2}")
