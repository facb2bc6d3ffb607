"""How the CPU time and peak memory of `train`, `eval` and `discover` grow with the images, boxes and classes.

python -m benchmarks.speed.scaling [--backbone ID] [--size N] [--images N] [--cases base,images]

The images are synthetic. Each command runs in a new process with an empty feature cache, and its time
excludes compilation. The epoch counts are fixed, since a small dataset would otherwise get more.
"""

import json
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
from PIL import Image, ImageDraw

import kindof
from benchmarks.tables import print_header, print_row
from kindof.data import DataSource

BOXES_PER_IMAGE = 3
CLASS_COUNT = 5
SIDE_LENGTH = 160
CASE_MULTIPLIERS = {"base": (1, 1, 1), "images": (10, 1, 1), "boxes": (1, 10, 1), "classes": (1, 1, 10)}
RECIPE_SETTINGS = {"epochs": 1, "refiner_epochs": 1, "head_epochs": 1, "queries": 64}
DISCOVER_THRESHOLD = 1e-4  # fills every image with unknown boxes: the worst case for discover


def write_data(directory: Path, images: int, boxes: int, classes: int) -> None:
    """Write a COCO split of rectangles on a noisy gray background, with one color per class."""
    directory.mkdir()
    generator = np.random.default_rng(0)
    annotations = []
    colors = generator.integers(256, size=(classes, 3)).tolist()
    for index in range(images):
        noise = Image.fromarray(generator.integers(100, 160, (8, 8), dtype=np.uint8))
        image = noise.resize((SIDE_LENGTH, SIDE_LENGTH)).convert("RGB")
        for class_id in generator.integers(classes, size=boxes).tolist():
            width, height = generator.integers(20, 50, 2).tolist()
            x, y = generator.integers([SIDE_LENGTH - width, SIDE_LENGTH - height]).tolist()
            ImageDraw.Draw(image).rectangle((x, y, x + width, y + height), tuple(colors[class_id]))
            annotations.append({"image_id": index, "category_id": class_id, "bbox": [x, y, width, height]})
        image.save(directory / f"{index}.png")
    content = {
        "images": [
            {"id": i, "file_name": f"{i}.png", "width": SIDE_LENGTH, "height": SIDE_LENGTH}
            for i in range(images)
        ],
        "annotations": annotations,
        "categories": [{"id": class_id, "name": f"kind{class_id}"} for class_id in range(classes)],
    }
    (directory / "_annotations.coco.json").write_text(json.dumps(content))


def prepare_backbone(root: Path, backbone: str | None, size: int) -> str:
    """Compile `backbone`, or a tiny random DINOv2 if it is None, and return its name."""
    import torch
    import transformers

    from kindof.networks.build import resolve_backbone
    from kindof.runtime import build_backbone_engine

    if backbone is None:
        transformers.utils.logging.disable_progress_bar()
        torch.manual_seed(0)
        config = transformers.Dinov2Config(
            hidden_size=32, num_hidden_layers=4, num_attention_heads=2, image_size=size
        )
        backbone = str(root / "backbone")
        transformers.Dinov2Model(config).save_pretrained(backbone)
    build_backbone_engine(resolve_backbone(backbone), size, "cpu")
    return backbone


def measure_train(data: Path, output_directory: Path, backbone: str, size: int) -> tuple[float, float]:
    recipe = kindof.Recipe().changed(**RECIPE_SETTINGS)
    cost = measure_cost(
        partial(
            kindof.train, data, output_directory, recipe=recipe, backbone=backbone, size=size, device="cpu"
        )
    )
    kindof.Detector.load(
        output_directory, device="cpu"
    )  # compile here, so that eval and discover do not import PyTorch
    return cost


def measure_evaluate(data: Path, model: Path) -> tuple[float, float]:
    detector = kindof.Detector.load(model, device="cpu", threads=1)
    return measure_cost(
        partial(kindof.evaluate, data, model=detector, split=DataSource(data).get_test_split())
    )


def measure_discover(data: Path, output_directory: Path, model: Path) -> tuple[float, float]:
    detector = kindof.Detector.load(model, device="cpu", threads=1)
    return measure_cost(
        partial(kindof.discover, data, output_directory, model=detector, threshold=DISCOVER_THRESHOLD)
    )


def measure_cost(function: Callable[[], object]) -> tuple[float, float]:
    """Return the CPU seconds of `function`, and the process's peak memory in MB."""
    logging.getLogger("kindof").setLevel(logging.ERROR)
    start = time.process_time()
    function()
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )
    return time.process_time() - start, peak_megabytes


def run_in_subprocess(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(
    *,
    backbone: str | None = None,
    size: int = 84,
    images: int = 200,
    cases: str = ",".join(CASE_MULTIPLIERS),
) -> None:
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        os.environ["KINDOF_CACHE"] = str(root / "cache")
        backbone = run_in_subprocess(prepare_backbone, root, backbone, size)
        print_header("images", "boxes per image", "classes", "command", "CPU seconds", "peak MB")
        for case in cases.split(","):
            counts = np.multiply(CASE_MULTIPLIERS[case], (images, BOXES_PER_IMAGE, CLASS_COUNT)).tolist()
            data, model, groups = (root / f"{case}-{name}" for name in ("data", "model", "groups"))
            write_data(data, *counts)
            costs = {"train": run_in_subprocess(measure_train, data, model, backbone, size)}
            costs["eval"] = run_in_subprocess(measure_evaluate, data, model)
            costs["discover"] = run_in_subprocess(measure_discover, data, groups, model)
            for command, (seconds, peak_megabytes) in costs.items():
                print_row(*counts, command, f"{seconds:.1f}", round(peak_megabytes))


if __name__ == "__main__":
    cyclopts.run(main)
