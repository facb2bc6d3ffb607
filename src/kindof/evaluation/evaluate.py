"""`evaluate`: score a model or a predictions file on a data set."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeGuard, get_args

from kindof.data import Dataset, DataSource, Sample
from kindof.data.fingerprints import SeenCounts
from kindof.errors import KindofError, format_truncated_list
from kindof.evaluation.bootstrap import compare_runs
from kindof.evaluation.coco_ap import compute_coco_ap
from kindof.evaluation.comparison import RunDetections, align_run
from kindof.evaluation.error_analysis import analyze_image
from kindof.evaluation.held_out import report_seen_images, select_held_out
from kindof.evaluation.matching import Matches, Protocol, index_classes, match_detections
from kindof.evaluation.metrics import compute_metrics
from kindof.evaluation.page import PAGE_FILE, render_page
from kindof.evaluation.pairing import DetectionsBySample, pair_predictions
from kindof.evaluation.report import Report
from kindof.inference.batch import load_detector, map_images
from kindof.inference.detector import Detector, run_detectors
from kindof.portable.postprocess import check_threshold
from kindof.results import Detection
from kindof.system.distributed import run_on_main_process
from kindof.system.filesystem import PathLike, check_output_files, write_atomically
from kindof.system.progress import log
from kindof.taxonomy import (
    Taxonomy,
    find_names,
    index_names,
    load_shipped_taxonomy,
    match_classes,
    normalize_name,
)

_Names = str | Sequence[str] | None


class _Run(NamedTuple):
    """The detections to score, and the metadata of the detector that produced them."""

    detections: RunDetections
    classes: list[str]
    taxonomy: Taxonomy
    senses: Mapping[str, list[str]] = {}
    box_counts: Mapping[str, int] | None = None  # training boxes per class
    seen_counts: SeenCounts | None = None


def evaluate(
    data: PathLike,
    *,
    model: PathLike | Detector | None = None,
    predictions: PathLike | None = None,
    classes: str | Sequence[str] | None = None,
    split: str | None = None,
    protocol: Protocol = "standard",
    taxonomy: PathLike | None = None,
    previous: str | Sequence[str] | None = None,
    threshold: float | None = None,
    against: PathLike | Detector | None = None,
    report: PathLike | None = None,
    overwrite: bool = False,
) -> Report:
    """Score a model, or any detector's predictions file, on a data set.

    Args:
        data: A COCO, VOC or YOLO data set.
        model: A `Detector`, or a model name or directory.
        predictions: A JSON Lines file to score instead of `model`. Requires `classes`.
        classes: The known classes; all other objects are unknown. Defaults to the model's.
        split: Defaults to the test split, else the validation split, else the model's held-out images.
        protocol: `standard`, or `published` for the evaluator of the papers.
        taxonomy: The tree for labelling unknowns and scoring those labels.
        previous: The known classes of previous tasks, for `map_previous` and `map_current`.
        threshold: The minimum score of a displayed detection, as for `predict`.
        against: A baseline model or predictions file, for differences with 95% intervals.
        report: A directory for `index.html`, a self-contained page that shows the errors.
        overwrite: Replace that page.

    Raises:
        KindofError: If the arguments conflict, an input is unreadable, a class name is not found, or the
            page exists.
    """
    if (model is None) == (predictions is None):
        raise KindofError("give either --model, or --predictions with --classes")
    if protocol not in get_args(Protocol):
        raise KindofError(f"no protocol '{protocol}'; choose standard or published")
    check_threshold(threshold)
    tree = None if taxonomy is None else Taxonomy.load(taxonomy)
    page_path = None if report is None else Path(report).expanduser() / PAGE_FILE
    if page_path:
        run_on_main_process(lambda: _check_page_path(page_path, overwrite))
    source = DataSource(data)
    full_dataset = source.read_split(split or source.get_test_split(), require_images=predictions is None)
    errors = list(full_dataset.errors)
    baseline = _read_file(against, full_dataset, threshold) if is_predictions_file(against) else None
    baseline_detector = None if against is None or baseline else load_detector(against)
    detector = model if model is None or isinstance(model, Detector) else Detector.load(model, taxonomy=tree)
    dataset = full_dataset
    if split is None:
        detectors = [item for item in (detector, baseline_detector) if item]
        dataset = select_held_out(full_dataset, detectors, is_only_split=len(source.splits) == 1)
    if detector:
        (run,) = _run_detectors([detector], dataset, classes, tree, threshold, errors)
    else:
        assert predictions is not None
        run = _read_run(predictions, full_dataset, classes, tree, threshold)
    if baseline_detector:
        (baseline,) = _predict_dataset([baseline_detector], dataset, threshold, errors)
    if baseline and detector:
        baseline = _rename_classes(baseline, _get_prompt_spellings(detector))
    result, displayed = _score_run(run, dataset, protocol, previous, baseline, errors)
    excluded_count = len(full_dataset.samples) - len(dataset.samples)
    result = replace(result, data=str(data), excluded_training_images=excluded_count)
    if page_path:
        run_on_main_process(lambda: _write_page(page_path, result, list(displayed), list(displayed.values())))
    return result


def evaluate_detectors(
    dataset: Dataset, detectors: Sequence[Detector], protocol: Protocol, previous: Sequence[_Names]
) -> Iterator[Report]:
    """Yield a report for each of `detectors` and its `previous` classes, from one pass over `dataset`."""
    errors = list(dataset.errors)
    runs = _run_detectors(detectors, dataset, None, None, None, errors)
    for run, previous_classes in zip(runs, previous, strict=True):
        yield _score_run(run, dataset, protocol, previous_classes, None, errors)[0]


def _score_run(
    run: _Run,
    dataset: Dataset,
    protocol: Protocol,
    previous: _Names,
    baseline: RunDetections | None,
    errors: list[str],
) -> tuple[Report, DetectionsBySample]:
    """Return the report of `run`, and the displayed detections that it scored."""
    known = index_names(run.classes)
    common_classes = match_classes(dataset.classes, dataset.senses, run.classes, run.senses)
    aliases = {alias: name for alias, name in common_classes.items() if normalize_name(alias) not in known}
    if aliases:
        log.info("Reading %s.", ", ".join(f"'{alias}' as '{name}'" for alias, name in aliases.items()))
    if not common_classes:
        log.warning(
            "None of the known classes is in %s, so all of its objects count as unknown.", dataset.path
        )
    if baseline and not baseline.max_count:
        _check_labels(baseline.ranked, run.classes, dataset)
    labels = _list_labels(run.detections.ranked, baseline.ranked if baseline else {})
    if excluded := [label for label in labels if normalize_name(label) not in known]:
        log.info("Ignoring detections of classes outside --classes: %s.", format_truncated_list(excluded))
    samples = [sample for sample in dataset.samples if sample in run.detections.ranked]

    def select_included(detections: DetectionsBySample) -> list[list[Detection]]:
        return [
            [d for d in detections.get(sample, ()) if not d.known or normalize_name(d.label) in known]
            for sample in samples
        ]

    def match_run(detections: DetectionsBySample) -> Matches:
        included = select_included(detections)
        return match_detections(samples, included, run.classes, protocol, dataset.format == "voc", aliases)

    ranked, displayed, _ = run.detections
    previous = [] if previous is None else find_names(previous, run.classes, "the known classes")
    matches = match_run(ranked)
    visible = matches if displayed is ranked else match_run(displayed)
    metrics = compute_metrics(matches, run.classes, protocol, run.taxonomy, visible, previous, run.box_counts)
    coco_metrics = compute_coco_ap(samples, select_included(ranked), index_classes(run.classes, aliases))
    differences = None
    if baseline:
        if run.detections.min_score or baseline.min_score:
            log.info("A predictions file is thresholded, so both runs are compared at its threshold.")
        aligned = match_run(align_run(run.detections, baseline))
        aligned_baseline = match_run(align_run(baseline, run.detections))
        differences = compare_runs(aligned, aligned_baseline, len(samples), protocol)
    seen = run.seen_counts
    report = Report(
        data=str(dataset.path),
        split=dataset.split,
        protocol=protocol,
        images=len(samples),
        excluded_training_images=0,
        seen_in_training=seen.training + seen.unrecorded if seen else None,
        seen_in_validation=seen.validation if seen else None,
        min_score=run.detections.min_score,
        metrics=replace(metrics, **coco_metrics),
        against=differences,
        read_as=aliases,
        class_ids=dataset.class_ids,
        problems=errors,
        matches=matches,
    )
    return report, dict(zip(samples, select_included(displayed), strict=True))


def is_predictions_file(source: object) -> TypeGuard[PathLike]:
    """Return whether `source` is the path of a predictions file, and not a model."""
    if not isinstance(source, str | os.PathLike):
        return False
    return Path(source).suffix in (".jsonl", ".json") or Path(source).is_file()


def _check_page_path(path: Path, overwrite: bool) -> None:
    if path.parent.is_file():
        raise KindofError(f"--report {path.parent} is a file; specify a directory")
    check_output_files([path], overwrite)


def _write_page(
    path: Path, report: Report, samples: Sequence[Sample], displayed: Sequence[Sequence[Detection]]
) -> None:
    classes = [row.name for row in report.metrics.per_class if row.known]
    pairs = zip(samples, displayed, strict=True)
    analyses = [analyze_image(sample, detections, classes, report.read_as) for sample, detections in pairs]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(render_page(report, analyses), encoding="utf-8", errors="replace")
    log.info("Wrote %s.", path)


def _read_file(file: PathLike, dataset: Dataset, threshold: float | None) -> RunDetections:
    """Return the detections of `file`. Without a `threshold`, all of them count as displayed."""
    ranked = pair_predictions(file, dataset)
    if not threshold:
        return RunDetections(ranked, ranked)
    return RunDetections(ranked, {key: [d for d in ranked[key] if d.score >= threshold] for key in ranked})


def _read_run(
    file: PathLike, dataset: Dataset, classes: _Names, tree: Taxonomy | None, threshold: float | None
) -> _Run:
    if classes is None:
        raise KindofError("--predictions needs --classes, the classes that the detector knows")
    detections = _read_file(file, dataset, threshold)
    available = [*dataset.classes, *_list_labels(detections.ranked), *load_shipped_taxonomy().leaves]
    known = find_names(classes, available, f"{dataset.path} or {file}")
    _check_labels(detections.ranked, known, dataset)
    if detections.min_score:
        log.info(
            "%s has no score below %g. If a threshold cut it, only its displayed metrics are comparable with"
            " those of `eval --model`; `predict --threshold 0` writes the boxes that the others need.",
            file,
            detections.min_score,
        )
    return _Run(detections, known, tree or load_shipped_taxonomy())


def _run_detectors(
    detectors: Sequence[Detector],
    dataset: Dataset,
    classes: _Names,
    tree: Taxonomy | None,
    threshold: float | None,
    errors: list[str],
) -> list[_Run]:
    known_lists = [
        d.classes if classes is None else find_names(classes, d.classes, "the model") for d in detectors
    ]
    predictions = _predict_dataset(detectors, dataset, threshold, errors)
    seen_counts = report_seen_images(detectors, predictions[0].ranked)
    runs = []
    for detector, known, detections, seen in zip(
        detectors, known_lists, predictions, seen_counts, strict=True
    ):
        spec = detector.spec
        known_keys = index_names(known).keys()
        is_unbiased = spec.ancestry and index_names(spec.ancestry.classes).keys() <= known_keys
        if spec.origin and not is_unbiased and index_names(dataset.classes).keys() - known_keys:
            log.warning(
                "This model started from %s, which may have learned boxes of the unknown classes."
                " For unbiased unknown metrics, train with --from none.",
                spec.origin.name,
            )
        if tree:
            detections = _relabel_unknowns(detections, tree)
        # A prompt such as `dogs` can rename a class, which must still match the data's `dog`.
        spellings = _get_prompt_spellings(detector)
        senses = dict(spec.senses)
        for name, label in zip(spec.classes, detector.classes, strict=False):
            if label != name:
                senses[label] = [normalize_name(name), *spec.senses.get(name, ())]
        box_counts = Counter[str]()
        for summary in spec.data:
            box_counts.update(
                {spellings.get(normalize_name(name), name): n for name, n in summary.boxes.items()}
            )
        runs.append(_Run(detections, known, tree or detector.taxonomy, senses, box_counts, seen))
    return runs


def _predict_dataset(
    detectors: Sequence[Detector], dataset: Dataset, threshold: float | None, errors: list[str]
) -> list[RunDetections]:
    """Return the detections of each of `detectors` on `dataset` at threshold 0, and at `threshold`."""

    def predict_image(index: int) -> tuple[int, list[list[Sequence[Detection]]]]:
        pairs = zip(detectors, run_detectors(detectors, dataset.samples[index].path), strict=True)
        return index, [
            [detector.postprocess(outputs, min_score).detections for min_score in (0, threshold)]
            for detector, outputs in pairs
        ]

    runs = [RunDetections({}, {}, detector.spec.postprocess.ranking.max_detections) for detector in detectors]
    indices = range(len(dataset.samples))
    for index, results in map_images(predict_image, indices, "Predicting", errors, detectors[0].lanes):
        for run, (ranked, displayed) in zip(runs, results, strict=True):
            run.ranked[dataset.samples[index]] = ranked
            run.displayed[dataset.samples[index]] = displayed
    if not runs[0].ranked:
        raise KindofError(f"{dataset.path}: no image of the '{dataset.split}' split can be read")
    return runs


def _get_prompt_spellings(detector: Detector) -> dict[str, str]:
    """Return the label of each class that a prompt renames, by the class's normalized name."""
    pairs = zip(detector.spec.classes, detector.classes, strict=False)
    return {normalize_name(name): label for name, label in pairs if label != name}


def _rename_classes(run: RunDetections, labels: Mapping[str, str]) -> RunDetections:
    """Return `run` with the `labels` of its known detections, which are keyed by normalized name."""

    def rename_detection(detection: Detection) -> Detection:
        label = labels.get(normalize_name(detection.label)) if detection.known else None
        return replace(detection, label=label) if label else detection

    return run.map_detections(rename_detection) if labels else run


def _relabel_unknowns(run: RunDetections, tree: Taxonomy) -> RunDetections:
    """Replace each group label in `run` that is a leaf of `tree` with its parent in `tree`."""

    def relabel_detection(detection: Detection) -> Detection:
        label = detection.label
        if not detection.known and label in tree and tree.get_spelling(label) not in tree.groups:
            return replace(detection, label=tree.path(label)[-2])
        return detection

    return run.map_detections(relabel_detection)


def _list_labels(*runs: DetectionsBySample) -> list[str]:
    return sorted({d.label for run in runs for detections in run.values() for d in detections if d.known})


def _check_labels(detections: DetectionsBySample, known: Sequence[str], dataset: Dataset) -> None:
    """Raise `KindofError` for a misspelled label in `detections`, which would silently lower the metrics."""
    if labels := _list_labels(detections):
        available = [*known, *dataset.classes, *load_shipped_taxonomy().leaves]
        find_names(labels, available, "--classes or the data")
