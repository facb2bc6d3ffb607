"""Completes a transformer model for prediction without PyTorch: its graphs, int8 ranges and precision."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random

import numpy as np
from safetensors.numpy import save

from kindof.config import ModelSpec
from kindof.config.model_spec import RANGES_FILE
from kindof.data import Sample
from kindof.evaluation.matching import match_detections
from kindof.evaluation.metrics import compute_average_precision
from kindof.inference.detector import Detector
from kindof.model.files import find_namer, read_ranges
from kindof.portable.box_ops import Floats
from kindof.portable.image_io import read_reduced_image, resize_image
from kindof.system.progress import log, track_progress


def write_runtime_files(
    directory: Path, training: Sequence[Sample], validation: Sequence[Sample], origin: Path | None
) -> None:
    """Add the graphs and the int8 ranges to the transformer model in `directory`, and select its precision.

    Args:
        directory: The model. Its `model.json` is rewritten.
        training: The images that the ranges are measured on.
        validation: The images on which int8 is compared with fp32.
        origin: The initial model, whose graphs are reused. After `learn`, so are its ranges.
    """
    from kindof.runtime.graph_archive import write_graphs
    from kindof.runtime.openvino_cpu import is_x86
    from kindof.runtime.transformer_graphs import measure_ranges

    spec = ModelSpec.load(directory)
    config = spec.recipe.calibration
    namer_path = find_namer(directory, spec)
    write_graphs(directory, spec, namer_path, origin)
    precision = "bf16"
    if config.int8_range_images and training and is_x86():
        size = spec.preprocessing.size
        samples = _draw_samples(training, config.int8_range_images)
        progress = track_progress(samples, "Measuring int8 ranges", len(samples))
        images = (resize_image(read_reduced_image(sample.path, size)[0], size, size) for sample in progress)
        ranges = measure_ranges(directory, spec, namer_path, images)
        if origin and spec.lessons:  # the old classes' images are not among `training`
            ranges = _merge_ranges(ranges, read_ranges(origin))
            precision = ModelSpec.load(origin).default_precision
        (directory / RANGES_FILE).write_bytes(save(ranges))
        labelled = [sample for sample in validation if len(sample.boxes)]
        if labelled and sum(len(sample.boxes) for sample in labelled) >= config.min_boxes:
            loss = measure_int8_loss(directory, _draw_samples(labelled, config.int8_check_images))
            precision = "int8" if loss <= config.int8_max_loss else "bf16"
            log.info("int8 changes validation AP by %+.1f, so the default precision is %s.", -loss, precision)
    spec.model_copy(update={"default_precision": precision}).save(directory)


def measure_int8_loss(directory: Path, samples: Sequence[Sample]) -> float:
    """Return the AP at IoU 0.5 of the model in `directory` in fp32, minus that in int8, in points.

    The classes are pooled, because the mean of their APs is too noisy on a few images.
    """

    def measure_ap(detector: Detector) -> float:
        results = detector.predict([sample.path for sample in samples], threshold=0)
        matches = match_detections(samples, [list(result) for result in results], detector.classes)
        is_known = matches.is_counted & (matches.class_indices != matches.unknown_index)
        object_count = max(1, sum(matches.object_counts[: matches.unknown_index]))
        return compute_average_precision(matches.matched_objects[is_known] >= 0, object_count)

    fp32_ap = measure_ap(Detector.load(directory, device="cpu", precision="fp32"))
    return fp32_ap - measure_ap(Detector.load(directory, device="cpu", precision="int8"))


def _draw_samples(samples: Sequence[Sample], max_count: int) -> list[Sample]:
    return Random(0).sample(samples, min(max_count, len(samples)))


def _merge_ranges(ranges: Mapping[str, Floats], old_ranges: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return ranges that contain both `ranges` and `old_ranges`, with the mean of their means."""
    merged = {}
    for name, new in ranges.items():
        old = old_ranges.get(name, new)
        merged[name] = np.stack(
            [np.minimum(new[0], old[0]), np.maximum(new[1], old[1]), (new[2] + old[2]) / 2]
        )
    return merged
