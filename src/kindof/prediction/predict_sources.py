"""`predict`: every worker process detects and draws, and the main process writes the predictions."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kindof.config.teachers import TeachersConfig
from kindof.errors import KindofError, translate_read_errors
from kindof.inference.batch import ModelLike, compute_settings_key, load_detector, map_images
from kindof.inference.detector import Detector
from kindof.portable.prompt_inputs import ExamplesLike, TextLike
from kindof.prediction.dataset_output import DatasetOutput
from kindof.prediction.output_plan import OutputPlan, get_plot_path, plan_outputs
from kindof.prediction.prediction_writer import ObjectCounts, PredictionWriter
from kindof.results.detections import Detections
from kindof.results.drawing import DrawingOptions
from kindof.results.image_files import is_complete_image, save_image
from kindof.system import distributed
from kindof.system.extras import require_train_extra
from kindof.system.filesystem import PathLike, compute_file_digest
from kindof.system.progress import log
from kindof.taxonomy import OBJECT, find_names, normalize_name
from kindof.video import Frame, TrackingOptions

_MAX_JPEG_SIDE = 65_500
_SETTINGS_KEY_LENGTH = 12
_DRAWING_LOCK = threading.Lock()  # bounds the memory of full-size images; matplotlib is not thread-safe


@dataclass
class PredictionSummary:
    """Totals over all sources, including those of a resumed run. A tracked object counts once."""

    images: int = 0
    known: int = 0
    unknown: int = 0
    problems: list[str] = field(default_factory=list)
    """An error message for each image or video that could not be read completely."""
    videos: int = 0
    frames: int = 0
    """The number of video frames that the model processed."""

    def add_image(self, known_count: int, unknown_count: int) -> None:
        self.images += 1
        self.known += known_count
        self.unknown += unknown_count

    def add_frame(self, frame: Frame) -> None:
        if frame.frame is not None:
            self.frames += 1
        is_known = [event.known for event in frame.events if event.event == "appeared"]
        self.known += is_known.count(True)
        self.unknown += is_known.count(False)


def predict(
    sources: PathLike | Iterable[PathLike],
    *,
    model: ModelLike = "coco",
    out: PathLike | None = None,
    json_file: PathLike | None = None,
    threshold: float | None = None,
    text: TextLike = None,
    examples: ExamplesLike = None,
    classes: str | Iterable[str] | None = None,
    format: str | None = None,
    masks: bool = False,
    line_width: int | None = None,
    labels: bool = True,
    scores: bool = True,
    profiles: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    stride: int = TrackingOptions.stride,
    appear_after: float = TrackingOptions.appear_after,
    leave_after: float = TrackingOptions.leave_after,
    timeout: float = TrackingOptions.timeout,
    each: Callable[[Detections], object] | None = None,
) -> PredictionSummary:
    """Detect objects in images, then in videos, in constant memory. Unreadable files are skipped.

    Under `torchrun` the images are sharded across the workers, and each worker returns the full summary.
    Videos are rejected under `torchrun` and with `resume`.

    Args:
        sources: Files, directories and globs; or one camera or stream, as for `track`.
        model: A `Detector`, an argument for `Detector.load`, or a factory to call after validation.
        out: The directory for annotated copies, and for `predictions.jsonl` unless `json_file` is given.
        json_file: The predictions file, with one line per image or frame.
        threshold: As for `Detector.predict`.
        text: As for `Detector.with_prompts`.
        examples: As for `Detector.with_prompts`.
        classes: Keep only these classes, and the classes and unknown objects below these groups.
        format: Write a `coco`, `yolo`, `voc` or `label-studio` data set in `out`, and no annotated copies.
        masks: Add SAM 2.1's mask for each box to the predictions, and to a `coco` data set.
        line_width: As for `Detections.draw`.
        labels: As for `Detections.draw`.
        scores: As for `Detections.draw`.
        profiles: Add each detection's profile to the predictions, and write a plot for each image.
        overwrite: Replace existing output files. A source file is never replaced.
        resume: Skip the unchanged images that the predictions file already lists, if it exists.
        stride: Process every `stride`-th video frame.
        appear_after: Seconds for which an object must be detected before it is reported.
        leave_after: Seconds for which an object must be undetected before it is reported as having left.
        timeout: Seconds to wait for a live source's next frame.
        each: Called in order, on the main process, with the detections of each processed image or frame.

    Raises:
        KindofError: An option or the model is invalid, or an output would replace an existing file.
    """
    options = TrackingOptions(threshold, stride, appear_after, leave_after, timeout)
    drawing = DrawingOptions(line_width, labels, scores)
    plan = distributed.run_on_main_process(
        lambda: plan_outputs(sources, out, json_file, overwrite, resume, format, masks)
    )
    detector = load_detector(model).with_prompts(text, examples)
    selected_labels = None if classes is None else _expand_groups(classes, detector)
    dataset = None
    if format and out is not None:
        unknown_labels = {*detector.taxonomy.groups, OBJECT}
        has_unknowns = selected_labels is None or bool(selected_labels & unknown_labels)
        dataset = DatasetOutput(Path(out).expanduser(), format, detector, has_unknowns, resume)
    mask_predictor = None
    if masks:
        with require_train_extra("--masks"):
            from kindof.prediction.masks import MaskPredictor

        mask_predictor = MaskPredictor(TeachersConfig().sam, detector.device, detector.threads)
    summary = PredictionSummary()
    writer = None

    def report_detections(detections: Detections, digest: str | None = None) -> None:
        if writer:
            writer.write(detections.to_dict(profiles), digest)
        if each and distributed.is_main_process():
            each(detections)
        if isinstance(detections, Frame):
            summary.add_frame(detections)
        else:
            summary.add_image(len(detections.known), len(detections.unknown))

    def process_image(path: Path) -> tuple[Detections, str | None]:
        with translate_read_errors(path):  # before decoding, so that a concurrent edit invalidates the line
            digest = compute_file_digest(path) if writer and path.is_file() else None
        detections = detector.postprocess(detector.run_model(path), threshold)
        if selected_labels is not None:
            detections = detections[[item.label in selected_labels for item in detections]]
        if mask_predictor:
            detections = mask_predictor.add_masks(path, detections)
        if plan.annotated_paths:  # before its line is written, because the line marks the image as complete
            with _DRAWING_LOCK:
                if dataset:
                    dataset.write_image(path, detections, plan.annotated_paths[path])
                else:
                    _save_annotated_image(detections, plan.annotated_paths[path], profiles, drawing)
        return detections, digest

    def has_outputs(path: Path) -> bool:
        if dataset:
            return dataset.has_image(path)
        return is_complete_image(path) and (not profiles or is_complete_image(get_plot_path(path)))

    with ExitStack() as stack:
        completed = ObjectCounts()
        pending = plan.images
        if plan.predictions_path:
            settings: list[object] = [None if threshold is None else float(threshold), profiles]
            # Omitted at their defaults, so that a file written without these options stays resumable.
            if selected_labels or format or masks or drawing != DrawingOptions():
                settings += [sorted(selected_labels or ()), format, masks, asdict(drawing)]
            key = compute_settings_key(detector, *settings)
            writer = PredictionWriter(plan.predictions_path, key[:_SETTINGS_KEY_LENGTH])
            stack.callback(writer.close)
            completed = distributed.run_on_main_process(lambda: writer.open(plan.images, resume))
        if completed:
            log.info("Images that %s already has: %d.", plan.predictions_path, len(completed))
            pending = distributed.run_on_main_process(
                lambda: _find_pending_images(plan, completed, has_outputs)
            )
        for counts in completed.values():
            summary.add_image(*counts)
        results = map_images(process_image, pending, "Predicting", summary.problems, detector.lanes)
        for detections, digest in stack.enter_context(closing(results)):
            if detections.image not in completed:  # otherwise only its annotated copy was missing
                report_detections(detections, digest)
        if dataset and (predictions_path := plan.predictions_path):
            copy_paths = {os.fspath(image): plan.annotated_paths[image] for image in plan.images}
            distributed.run_on_main_process(lambda: dataset.write_index(predictions_path, copy_paths))
        for video in plan.videos:
            from kindof.prediction.video_prediction import predict_video  # imports `av`

            previous_frame_count = summary.frames
            try:
                path = plan.annotated_paths.get(video)
                predict_video(video, path, detector, options, report_detections, drawing, selected_labels)
            except KindofError as error:
                log.warning("%s", error)
                summary.problems.append(str(error))
            if summary.frames > previous_frame_count:
                summary.videos += 1
    return summary


def _expand_groups(names: str | Iterable[str], detector: Detector) -> set[str]:
    """Return the labels at or below `names`. Raises `KindofError` if one is not a class or a group."""
    taxonomy = detector.taxonomy
    available = [*detector.classes, *taxonomy.groups, OBJECT]
    keys = set(map(normalize_name, find_names(names, available, "the model's classes and groups")))
    paths = {name: taxonomy.path(name) if name in taxonomy else () for name in available}
    if detector.prompt_key and (prompts := detector.postprocessor.prompts):
        paths |= prompts.list_paths()
    return {name for name, path in paths.items() if keys & set(map(normalize_name, (*path, name)))}


def _find_pending_images(
    plan: OutputPlan, completed: ObjectCounts, has_outputs: Callable[[Path], bool]
) -> list[Path]:
    """Return the images that lack a line, or whose copy fails `has_outputs`."""

    def is_complete(image: Path) -> bool:
        path = plan.annotated_paths.get(image)
        return os.fspath(image) in completed and (path is None or has_outputs(path))

    return [image for image in plan.images if not is_complete(image)]


def _save_annotated_image(
    detections: Detections, path: Path, profiles: bool, drawing: DrawingOptions
) -> None:
    annotated_image = detections.draw(**asdict(drawing))
    annotated_image.thumbnail((_MAX_JPEG_SIDE, _MAX_JPEG_SIDE))
    get_plot_path(path).unlink(missing_ok=True)
    save_image(annotated_image, path, quality=90, subsampling=0)
    if profiles:
        from kindof.results.plots import plot_profiles  # matplotlib is slow to import

        save_image(plot_profiles(detections.detections), get_plot_path(path))
