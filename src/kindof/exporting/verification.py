"""Verifies that an exported model reproduces the library's detections."""

import json
import subprocess
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kindof.errors import KindofError
from kindof.exporting.package import SCRIPTS_DIRECTORY
from kindof.inference.detector import Detector
from kindof.portable.detection import Detection
from kindof.results.detections import Detections
from kindof.system.progress import track_progress
from kindof.system.threads import get_thread_limit

Case = tuple[float | None, list[str]]
"""A threshold and text prompts."""

_UNPROMPTED_CASES: list[Case] = [(None, []), (0, [])]  # the default detections, and the top 100 boxes
_SAMPLE_PROMPT_COUNT = 20
_SCORE_TOLERANCE = 1e-3
_BOX_TOLERANCE = 1e-3  # as a fraction of the image's side
_ROUNDING_TOLERANCE = 0.011  # pixels; boxes are rounded to 0.01
# Rounding can flip a near tie between two boxes, or at a threshold.
_MAX_IMAGE_MISMATCH_RATE = 0.1
_MAX_TOTAL_MISMATCH_RATE = 0.01
_SAMPLE_IMAGES = {
    "matplotlib": ["mpl-data/sample_data/grace_hopper.jpg"],
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
}


class Agreement(NamedTuple):
    image_count: int
    detection_count: int
    """The default detections, the top 100 boxes and those with prompts, summed over the images."""
    mismatch_count: int


def find_sample_images() -> list[Path]:
    """Return the sample images of kindof's dependencies. Raise `KindofError` if none is installed."""
    paths = [Path(str(files(package)), name) for package, names in _SAMPLE_IMAGES.items() for name in names]
    existing_paths = [path for path in paths if path.is_file()]
    if not existing_paths:
        raise KindofError("no sample image is installed to verify the export on; give --check IMAGES")
    return existing_paths


def list_cases(detector: Detector, texts: Sequence[str]) -> list[Case]:
    """Return the cases to verify. If `detector` takes prompts, one has `texts`, or else a sample of nouns."""
    if detector.lexicon and detector.supports_prompts and not texts:
        names = detector.lexicon.vocabulary.names
        texts = names[:: max(1, len(names) // _SAMPLE_PROMPT_COUNT)]
    return [*_UNPROMPTED_CASES, (0, list(texts))] if texts else _UNPROMPTED_CASES


def predict_with_library(
    detector: Detector, images: Sequence[Path], cases: Sequence[Case] = _UNPROMPTED_CASES
) -> list[list[Detections]]:
    """Return the detections of each of `images` in each of `cases`."""
    prompted = [(detector.with_prompts(texts), threshold) for threshold, texts in cases]
    results = map(detector.run_model, track_progress(images, "Running the library", len(images)))
    return [[item.postprocess(outputs, threshold) for item, threshold in prompted] for outputs in results]


def verify_export(
    directory: Path,
    images: Sequence[Path],
    expected: Sequence[Sequence[Detections]],
    cases: Sequence[Case] = _UNPROMPTED_CASES,
) -> Agreement:
    """Run the export on `images` without kindof. Raise `KindofError` unless it reproduces `expected`."""
    counts = np.array(  # [images, cases, 2]
        [
            [_count_mismatches(*pair) for pair in zip(expected_results, actual_results, strict=True)]
            for expected_results, actual_results in zip(
                expected, _run_export(directory, images, cases), strict=True
            )
        ]
    )
    totals = counts[..., 0]
    mismatches = counts[..., 1]
    image_rates = mismatches.sum(axis=1) / totals.sum(axis=1).clip(min=1)
    exceeds_total_rate = (mismatches.sum(axis=0) > _MAX_TOTAL_MISMATCH_RATE * totals.sum(axis=0)).any()
    if image_rates.max() > _MAX_IMAGE_MISMATCH_RATE or exceeds_total_rate:
        raise KindofError(
            f"nothing was exported, since {mismatches.sum()} of {totals.sum()} detections differ from the"
            f" library's, most in {images[image_rates.argmax()]}; try other --check images or another"
            " onnxruntime"
        )
    return Agreement(len(images), int(totals.sum()), int(mismatches.sum()))


def _run_export(
    directory: Path, images: Sequence[Path], cases: Sequence[Case]
) -> list[list[list[Detection]]]:
    process = subprocess.run(
        [sys.executable, "-B", "-P", SCRIPTS_DIRECTORY / "run_export.py"],
        input=json.dumps([[str(image.absolute()) for image in images], cases, get_thread_limit()]).encode(),
        cwd=directory,
        capture_output=True,
    )
    if process.returncode:
        error_lines = process.stderr.decode(errors="replace").splitlines()
        reason = error_lines[-1] if error_lines else f"exit status {process.returncode}"
        raise KindofError(f"nothing was exported, since the result does not run: {reason}")
    return [
        [[Detection(**fields) for fields in detections] for detections in json.loads(line)]
        for line in process.stdout.splitlines()
    ]


def _count_mismatches(expected: Detections, actual: Sequence[Detection]) -> tuple[int, int]:
    """Return the larger length of `expected` and `actual`, and the larger count of unmatched detections.

    A box whose score is zero within the tolerance needs no match: rounding decides which of them are listed.
    """
    tolerance = _BOX_TOLERANCE * np.array([expected.width, expected.height] * 2) + _ROUNDING_TOLERANCE

    def is_match(a: Detection, b: Detection) -> bool:
        return (
            (a.label, a.known, a.path, a.prompted, a.guess)
            == (b.label, b.known, tuple(b.path), b.prompted, b.guess)
            and abs(a.score - b.score) <= _SCORE_TOLERANCE
            and bool((np.abs(np.subtract(a.box, b.box)) <= tolerance).all())
        )

    missing = []
    unexpected = list(actual)
    for detection in expected:
        if match := next((candidate for candidate in unexpected if is_match(detection, candidate)), None):
            unexpected.remove(match)
        else:
            missing.append(detection)
    counts = [sum(box.score > _SCORE_TOLERANCE for box in boxes) for boxes in (missing, unexpected)]
    return max(len(expected), len(actual)), max(counts)
