"""The accuracy and the cost of prompts, and the naming of unknowns, for a transformer model.

python -m benchmarks.prompts accuracy DATA [--model M] [--examples DATA] [--crops N] [--cache DIR]
python -m benchmarks.prompts naming DATA [--model M] [--cache DIR]
python -m benchmarks.prompts speed DATA [--model M] [--images N]
"""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from random import Random
from statistics import mean, median

import cyclopts
import numpy as np

from benchmarks.tables import print_header, print_row
from kindof import Detection, Detections, Detector, Taxonomy
from kindof.data import Dataset, DataSource, Sample
from kindof.evaluation import MATCH_IOU, Matches, compute_metrics, match_detections
from kindof.inference import ImageOutputs
from kindof.inference.crop_semantics import replace_semantics
from kindof.portable.box_ops import box_iou
from kindof.portable.image_io import read_image
from kindof.portable.outputs import GraphOutputs
from kindof.semantics import load_vocabulary
from kindof.system.filesystem import compute_file_digest
from kindof.taxonomy import normalize_name

EXAMPLES_PER_CLASS = 3
MIN_EXAMPLE_SIDE = 48  # pixels
ABSENT_PROMPTS_PER_IMAGE = 3
TIMED_PROMPT_COUNT = 100

app = cyclopts.App()


def read_dataset(data: Path, split: str | None) -> Dataset:
    source = DataSource(data)
    return source.read_split(split or source.get_test_split())


def draw_samples(samples: list[Sample], count: int | None) -> list[Sample]:
    return samples if count is None else Random(0).sample(samples, min(count, len(samples)))


def run_images(detector: Detector, samples: Sequence[Sample], cache: Path | None) -> list[ImageOutputs]:
    """Return the graph outputs of `samples`. `cache` is a directory for one model's, by image digest."""
    results = []
    for sample in samples:
        path = cache and cache / f"{compute_file_digest(sample.path)}.npz"
        if path and path.is_file():
            outputs = GraphOutputs(**np.load(path))
        else:
            outputs = detector.run_model(sample.path).outputs
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                np.savez(path, **outputs._asdict())
        results.append(ImageOutputs(sample.path, sample.width, sample.height, outputs))
    return results


def match_run(
    detector: Detector, samples: Sequence[Sample], images: Sequence[ImageOutputs], threshold: float | None
) -> tuple[list[Detections], Matches]:
    detections = [detector.postprocess(image, threshold) for image in images]
    return detections, match_detections(samples, [item.detections for item in detections], detector.classes)


def select_examples(samples: Sequence[Sample], names: Sequence[str]) -> dict[str, list[tuple[Path, list]]]:
    """Return `EXAMPLES_PER_CLASS` random boxes for each of `names`, preferring those that are not tiny."""
    boxes = defaultdict(list)
    for sample in samples:
        for label, box in compress(zip(sample.labels, sample.boxes, strict=True), ~sample.crowd):
            boxes[normalize_name(label)].append((sample.path, box.tolist()))
    examples = {}
    for name in filter(lambda name: normalize_name(name) in boxes, names):
        candidates = boxes[normalize_name(name)]
        Random(0).shuffle(candidates)
        candidates.sort(key=lambda item: np.subtract(item[1][2:], item[1][:2]).min() < MIN_EXAMPLE_SIDE)
        examples[name] = candidates[:EXAMPLES_PER_CLASS]
    return examples


def embed_crops(detector: Detector, image: ImageOutputs, crop_count: int) -> ImageOutputs:
    """Return `image` as `detector` would give it with `crops=crop_count`."""
    pixels = read_image(image.source)
    return image._replace(
        outputs=replace_semantics(pixels, image.outputs, crop_count, detector.spec.postprocess)
    )


def measure_false_alarms(
    detector: Detector, names: Sequence[str], samples: Sequence[Sample], images: Sequence[ImageOutputs]
) -> float | None:
    """Return the percentage of images without a class on which its name, as the only prompt, draws a box."""
    random = Random(0)
    prompted = {name: detector.with_prompts([name]) for name in names}
    alarms = []
    for sample, image in zip(samples, images, strict=True):
        present = set(map(normalize_name, sample.labels))
        absent = [name for name in names if normalize_name(name) not in present]
        for name in random.sample(absent, min(ABSENT_PROMPTS_PER_IMAGE, len(absent))):
            alarms.append(any(item.prompted for item in prompted[name].postprocess(image)))
    return 100 * mean(alarms) if alarms else None


def format_percent(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"


@app.command(name="accuracy")
def measure_accuracy(
    data: Path,
    *,
    model: str = "voc",
    split: str | None = None,
    images: int | None = None,
    examples: Path | None = None,
    crops: int = 0,
    cache: Path | None = None,
) -> None:
    """Prompt for every class of `data` that the model lacks, and print AP at IoU 0.5.

    Args:
        data: A data set.
        model: A transformer model.
        split: The default is the test split.
        images: Use a random sample of this many images.
        examples: A data set whose train split supplies example boxes.
        crops: Also score with SigLIP 2 itself on the crops of each image's top boxes, this many.
        cache: A directory for this model's graph outputs on `data`.
    """
    detector = Detector.load(model)
    dataset = read_dataset(data, split)
    samples = draw_samples(dataset.samples, images)
    class_keys = set(map(normalize_name, detector.classes))
    names = [label for label in dataset.classes if normalize_name(label) not in class_keys]
    text_detector = detector.with_prompts(names)  # rejects a strict model before any image is run
    outputs = run_images(detector, samples, cache)
    runs = {"none": (detector, outputs), "text": (text_detector, outputs)}
    if examples:
        boxes = select_examples(read_dataset(examples, "train").samples, names)
        runs["examples"] = detector.with_prompts(examples=boxes), outputs
        runs["text and examples"] = detector.with_prompts(names, boxes), outputs
    if crops:
        runs["text, on crops"] = text_detector, [embed_crops(detector, image, crops) for image in outputs]

    print(f"{len(samples)} images, {len(names)} prompts\n")
    print_header("prompts", "AP50 of the prompts", "known mAP", "displayed precision", "displayed recall")
    for title, (prompted, run_outputs) in runs.items():
        _, ranked = match_run(prompted, samples, run_outputs, 0)
        _, displayed = match_run(prompted, samples, run_outputs, None)
        class_count = len(detector.classes)
        rows = compute_metrics(ranked, prompted.classes).per_class[: len(prompted.classes)]
        parts = [
            [row.ap for row in part if row.ap is not None]
            for part in (rows[class_count:], rows[:class_count])
        ]
        is_prompted = (displayed.class_indices >= class_count) & (displayed.class_indices < len(rows))
        is_hit = displayed.matched_objects[is_prompted & displayed.is_counted] >= 0
        totals = len(is_hit), sum(displayed.object_counts[class_count:-1])
        values = [mean(aps) if aps else None for aps in parts]
        values += [100 * is_hit.sum() / total if total else None for total in totals]
        print_row(title, *map(format_percent, values))
    rate = format_percent(measure_false_alarms(detector, names, samples, outputs))
    print(f"\nOne prompt for an absent class draws a box on {rate}% of images.")


@app.command(name="naming")
def measure_naming(
    data: Path,
    *,
    model: str = "voc",
    split: str | None = None,
    watch: str = "zebra",
    cache: Path | None = None,
) -> None:
    """Print how well unknowns are named, with less and less of the model's taxonomy.

    Args:
        data: A data set whose classes are in that taxonomy.
        model: A transformer model.
        split: The default is the test split.
        watch: An unknown class, for the labels that its objects are displayed with.
        cache: As for `accuracy`.
    """
    detector = Detector.load(model)
    samples = read_dataset(data, split).samples
    outputs = run_images(detector, samples, cache)
    full = detector.taxonomy
    no_senses: dict[str, list[str]] = {group: [] for group in full.groups}
    listed = {*detector.classes, *full.groups}
    groups = {group: [name for name in members if name in listed] for group, members in full.groups.items()}
    detectors = {
        "names, members and senses": detector,
        "names and members": Detector.load(model, taxonomy=Taxonomy(full.groups, no_senses)),
        "names alone": Detector.load(model, taxonomy=Taxonomy(groups, no_senses)),
    }
    print_header("groups have", "HAcc", "name precision", "named", "with a guess", "guess is the class")
    for title, named in detectors.items():
        _, ranked = match_run(named, samples, outputs, 0)
        detections, displayed = match_run(named, samples, outputs, None)
        metrics = compute_metrics(ranked, detector.classes, taxonomy=full, visible_matches=displayed)
        pairs = [
            (item, label)
            for sample, image_detections in zip(samples, detections, strict=True)
            for item, label in pair_with_objects(sample, image_detections.unknown)
            if normalize_name(label) not in map(normalize_name, detector.classes)
        ]
        guesses = [normalize_name(item.guess) == normalize_name(label) for item, label in pairs if item.guess]
        fractions = (
            [item.label != "object" for item, _ in pairs],
            [bool(item.guess) for item, _ in pairs],
            guesses,
        )
        values = [metrics.hierarchy_accuracy, metrics.name_precision]
        print_row(title, *map(format_percent, values + [100 * mean(item or [0]) for item in fractions]))

    counts = Counter(
        item.label if item.known else f"unknown {item.label}"
        for sample, image in zip(samples, outputs, strict=True)
        for item, label in pair_with_objects(sample, detector.postprocess(image))
        if label == watch
    )
    total = sum(sample.labels.count(watch) for sample in samples)
    print(f"\nOf {total} objects of the class {watch}: {dict(counts.most_common())}")


def pair_with_objects(sample: Sample, detections: Detections) -> list[tuple[Detection, str]]:
    """Return the top-scoring detection on each object of `sample` that has one, with that object's class."""
    is_match = box_iou(sample.boxes, detections.xyxy) > MATCH_IOU
    rows = compress(zip(is_match, sample.labels, strict=True), ~sample.crowd)
    return [(detections[row.argmax()], label) for row, label in rows if row.any()]


@app.command(name="speed")
def measure_speed(data: Path, *, model: str = "voc", images: int = 60) -> None:
    """Print the time that `TIMED_PROMPT_COUNT` text prompts add to a warm `predict` of `images` of `data`."""
    detector = Detector.load(model)
    text = Random(0).sample(sorted(set(load_vocabulary().nouns)), TIMED_PROMPT_COUNT)
    ratios = []
    for index, sample in enumerate(draw_samples(read_dataset(data, None).samples, images)):
        seconds = {}
        for is_prompted in (False, True) if index % 2 else (True, False):  # alternate which runs first
            start = time.perf_counter()
            detector.predict(sample.path, text=text if is_prompted else None)
            seconds[is_prompted] = time.perf_counter() - start
        ratios.append(seconds[True] / seconds[False])
    print(f"median ratio of the time with {len(text)} prompts to the time without: {median(ratios):.3f}")


if __name__ == "__main__":
    app()
