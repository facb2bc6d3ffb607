"""The discover, name and learn cycle, with a shipped model on real images."""

import json

import numpy as np
from support.samples import find_single_object_images

import kindof
from kindof import Detector
from kindof.data import DataSource
from kindof.inference.detector import run_detectors
from kindof.portable.box_ops import box_iou


def select_overlapping(box, detections):
    return [detection for detection in detections if box_iou(box, np.array([detection.box]))[0, 0] > 0.5]


def find_group(groups, boxes_by_path):
    """Return the group with the most members that overlap a box of `boxes_by_path`."""

    def count_matches(group):
        members = [member for member in group.members if member.picture.path in boxes_by_path]
        return sum(len(select_overlapping(boxes_by_path[m.picture.path], [m.detection])) for m in members)

    return max(groups, key=count_matches)


def predict_labels(detectors, boxes_by_path):
    """Return each detector's labels for five objects that were not in the discovery images."""
    labels = [[] for _ in detectors]
    for path, box in list(boxes_by_path.items())[7:12]:
        for detector, outputs, row in zip(detectors, run_detectors(detectors, path), labels, strict=True):
            detections = select_overlapping(box, detector.postprocess(outputs))
            row += [detection.label if detection.known else "unknown" for detection in detections]
    return labels


def test_discovered_groups_are_learned_and_dismissed(real_data_directory, tmp_path):
    samples = DataSource(real_data_directory / "coco").read_split("train").samples
    pizzas = find_single_object_images(samples, "pizza")
    toilets = find_single_object_images(samples, "toilet")
    detector = Detector.load("voc", device="cpu", threads=1)
    directory = tmp_path / "discovery"
    groups = kindof.discover([*list(pizzas)[:7], *list(toilets)[:7]], directory, model=detector).groups

    assert "food" in find_group(groups, pizzas).path
    names = {find_group(groups, pizzas).name: "pizza", find_group(groups, toilets).name: "dismiss"}
    content = json.loads((directory / "groups.json").read_text())
    for category in content["categories"]:
        category["name"] = names.get(category["name"], category["name"])
    (directory / "groups.json").write_text(json.dumps(content))
    learned = Detector.load(kindof.learn(directory, tmp_path / "model", model="voc", device="cpu"))

    assert learned.classes == [*detector.classes, "pizza"]
    before, after = predict_labels([detector, learned], pizzas)
    assert before.count("unknown") >= 2  # in two close-ups, the table's box hides the unknown
    assert after.count("pizza") >= 4
    assert set(after) <= {"pizza", "unknown", "dining table"}
    before, after = predict_labels([detector, learned], toilets)
    assert before.count("unknown") >= 4
    assert len(after) <= 1
