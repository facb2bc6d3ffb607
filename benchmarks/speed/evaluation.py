"""The CPU time of `eval` on a predictions file, from files to AP: compared with pycocotools, and by load.

python -m benchmarks.speed.evaluation [--images N] [--only comparison|growth]
"""

import contextlib
import io
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

import cyclopts
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from kindof import evaluate

BOX_RANGE = ([0, 0, 20, 20], [400, 280, 200, 200])  # xywh


class Workload(NamedTuple):
    images: int
    boxes: int = 100  # detections per image
    objects: int = 7  # per image, as in COCO
    classes: int = 80


def write_inputs(directory: Path, load: Workload) -> list[str]:
    """Write a dataset and detections in both formats, a third of them near an object. Return the classes."""
    generator = np.random.default_rng(0)
    names = [f"class {number}" for number in range(load.classes)]
    annotations = []
    results = []
    lines = []
    for image in range(load.images):
        truth = generator.uniform(*BOX_RANGE, (load.objects, 4))
        boxes = generator.uniform(*BOX_RANGE, (load.boxes, 4))
        classes = generator.integers(load.classes, size=load.objects)
        labels = generator.integers(load.classes, size=load.boxes)
        object_indices = generator.integers(load.objects, size=load.boxes // 3)
        boxes[: len(object_indices)] = truth[object_indices] + generator.uniform(
            -15, 15, (len(object_indices), 4)
        )
        labels[: len(object_indices)] = classes[object_indices]
        scores = generator.random(load.boxes).round(4).tolist()
        rows = list(zip(boxes.round(2).tolist(), labels.tolist(), scores, strict=True))
        annotations += [
            {"image_id": image, "category_id": class_id, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            for box, class_id in zip(truth.round(2).tolist(), classes.tolist(), strict=True)
        ]
        results += [
            {"image_id": image, "category_id": label, "bbox": box, "score": score}
            for box, label, score in rows
        ]
        detections = [
            {
                "box": [x, y, round(x + w, 2), round(y + h, 2)],
                "score": score,
                "label": names[label],
                "known": True,
            }
            for (x, y, w, h), label, score in rows
        ]
        lines.append(json.dumps({"image": f"{image}.jpg", "detections": detections}))
    content = {
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "width": 640, "height": 480} for n in range(load.images)
        ],
        "annotations": [{"id": id_, **annotation} for id_, annotation in enumerate(annotations, 1)],
        "categories": [{"id": id_, "name": name} for id_, name in enumerate(names)],
    }
    directory.mkdir(exist_ok=True)
    (directory / "truth.json").write_text(json.dumps(content))
    (directory / "results.json").write_text(json.dumps(results))
    (directory / "predictions.jsonl").write_text("\n".join(lines))
    return names


def time_kindof(directory: Path, names: list[str]) -> tuple[float, float | None]:
    start = time.process_time()
    report = evaluate(directory / "truth.json", predictions=directory / "predictions.jsonl", classes=names)
    return time.process_time() - start, report.to_dict()["ap50"]


def time_pycocotools(directory: Path, ap50_only: bool) -> tuple[float, float]:
    """With `ap50_only`, skip the other nine IoU thresholds, the area ranges and lower detection limits."""
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(directory / "truth.json"))
        evaluator = COCOeval(truth, truth.loadRes(str(directory / "results.json")), "bbox")
        if ap50_only:
            evaluator.params.iouThrs = np.array([0.5])
            evaluator.params.areaRng = evaluator.params.areaRng[:1]
            evaluator.params.maxDets = [100]
        evaluator.evaluate()
        evaluator.accumulate()
    return time.process_time() - start, 100 * evaluator.eval["precision"][0, :, :, 0, -1].mean()


def compare_with_pycocotools(directory: Path, images: int) -> None:
    names = write_inputs(directory, Workload(images))
    print(f"{images} images of 100 boxes")
    print("kindof: {:.1f} s, AP50 {:.2f}".format(*time_kindof(directory, names)))
    print(
        "pycocotools, IoU 0.5 alone: {:.1f} s, AP50 {:.2f}".format(
            *time_pycocotools(directory, ap50_only=True)
        )
    )
    print("pycocotools: {:.1f} s, AP50 {:.2f}".format(*time_pycocotools(directory, ap50_only=False)))


def measure_growth(directory: Path, images: int) -> None:
    """Interleave the base load with the larger ones, since CPU time varies on a busy machine."""
    base = Workload(images // 10)
    loads = [base._replace(images=images), base._replace(boxes=1000), base._replace(boxes=1000, objects=70)]
    loads += [base._replace(classes=800)]
    names = {load: write_inputs(directory / str(load), load) for load in (base, *loads)}
    seconds = defaultdict(list)
    for load in [load for larger in loads for load in (base, larger)] * 3:
        seconds[load].append(time_kindof(directory / str(load), names[load])[0])
    for load, times in seconds.items():
        print(f"{load}: {fmean(times):.2f} s, {fmean(times) / fmean(seconds[base]):.1f} times as long")


def main(*, images: int = 5000, only: Literal["comparison", "growth"] | None = None) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        time_kindof(directory, write_inputs(directory, Workload(10)))  # warm-up: imports and WordNet
        if only != "growth":
            compare_with_pycocotools(directory, images)
        if only != "comparison":
            measure_growth(directory, images)


if __name__ == "__main__":
    cyclopts.run(main)
