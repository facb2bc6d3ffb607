"""A server with a fake detector and a fake training job, and an audit directory for it to review."""

import sys
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from unittest.mock import patch

import kindof
from kindof import Detection, Detections, KindofError
from kindof.auditing.findings import (
    AUDIT_FILE,
    FINDINGS_FILE,
    LABELS_FILE,
    AuditInfo,
    Finding,
    ImageLabels,
    LabelledObject,
    write_records,
)
from kindof.config import BackboneSpec, ModelSpec, Preprocessing, Thresholds
from kindof.portable.detection import Level
from kindof.portable.image_io import read_image_size
from kindof.server import job_manager
from kindof.server.model_registry import DetectorOptions
from support import fake_lesson
from support.samples import write_files
from support.servers import run_server

DOG = Detection((20, 30, 90, 100), 0.62, "dog", True, ("animal", "dog"), (Level("dog", 0.91),))
DEFAULT_ONLY = Detection((100, 30, 150, 100), 0.35, "animal", False, ("animal",), guess="fox")
LOW_SCORING = Detection((100, 5, 150, 20), 0.295, "cat", True)
OBJECTS = DOG, DEFAULT_ONLY, LOW_SCORING
DOG_BOX = 10, 10, 50, 50
CAT_BOX = 80, 10, 120, 50


class FakeDetector:
    """Detects `objects`, or a box named after its directory if it is a lesson, and a box per prompt."""

    lanes = 1
    supports_prompts = True
    classes = ("dog", "cat")
    spec = ModelSpec(
        classes=classes,
        class_ids={"dog": 1, "cat": 2},
        groups={"animal": ["dog", "cat"]},
        backbone=BackboneSpec(id="none", revision="none", width=8, patch=14),
        preprocessing=Preprocessing(size=112),
        thresholds=Thresholds(known=0.5, unknown=0.3),
    )
    taxonomy = spec.taxonomy

    def __init__(self, directory, objects):
        self.model_directory = Path(directory)
        name = self.model_directory.name
        self.objects = [Detection(DOG.box, 0.9, name, True)] if name.startswith("lesson") else objects

    def with_prompts(self, text, examples):
        if text == "invalid":
            raise KindofError("this text needs the text encoder")
        boxes = dict.fromkeys(text.split(",") if text else (), DOG_BOX)
        boxes |= {name: box for name, [(_, box)] in (examples or {}).items()}
        prompted = copy(self)
        prompted.objects = [*self.objects]
        prompted.objects += [Detection(box, 0.7, name, True, prompted=True) for name, box in boxes.items()]
        return prompted

    def predict(self, content, threshold=None):
        omitted = LOW_SCORING if threshold is None else DEFAULT_ONLY  # as a strict model's two lists differ
        objects = tuple(item for item in self.objects if item != omitted)
        return Detections(None, *read_image_size(content), objects)


@contextmanager
def use_fakes(objects=OBJECTS):
    with (
        patch.object(DetectorOptions, "load_detector", lambda _, model: FakeDetector(model, objects)),
        patch.object(job_manager, "_JOB_COMMAND", [sys.executable, "-IS", fake_lesson.__file__]),
    ):
        yield


@contextmanager
def run_fake_server(review_directory=None, objects=OBJECTS, **options):
    with use_fakes(objects), run_server("original", review_directory, **options) as client:
        yield client


def write_audit_directory(root):
    """Write an audit of one image with a dog and a cat, and five findings."""
    directory = write_files(root, {"images/a.png": (160, 120), "audit/.keep": ""}) / "audit"
    paths = {"data": root, "image_directory": root / "images"}
    info = AuditInfo(split="train", format="coco", class_ids={"dog": 1, "cat": 2}, **paths)
    objects = [LabelledObject(DOG_BOX, "dog"), LabelledObject(CAT_BOX, "cat")]
    dog = {"annotation": 0, "original_box": DOG_BOX, "original_label": "dog"}
    cat = {"annotation": 1, "original_box": CAT_BOX, "original_label": "cat"}
    findings = [
        {"kind": "wrong_class", "box": DOG_BOX, "label": "cat"} | dog,
        {"kind": "spurious", "box": CAT_BOX, "label": "cat"} | cat,
        {"kind": "missing", "box": (10.25, 60, 50, 110), "label": "dog"},
        {"kind": "unknown", "box": (80, 60, 120, 110), "label": "animal"},
        {"kind": "bad_box", "box": (82, 12, 130, 55), "label": "cat"} | cat,
    ]
    write_records(directory / AUDIT_FILE, [info])
    write_records(directory / LABELS_FILE, [ImageLabels("a.png", 160, 120, objects)])
    write_records(
        directory / FINDINGS_FILE,
        [Finding(id=id_, image="a.png", score=1 / id_, **fields) for id_, fields in enumerate(findings, 1)],
    )
    return directory


if __name__ == "__main__":
    with use_fakes():
        kindof.serve("original", review=sys.argv[1], port=int(sys.argv[2]))
