"""`track`: run the detector and the tracker on each frame, while later frames are decoded."""

import math
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from pathlib import Path

from kindof.data import LiveSource, make_missing_source_error, parse_live_source
from kindof.errors import KindofError
from kindof.inference.batch import ModelLike, load_detector
from kindof.inference.detector import Detector, ImageOutputs
from kindof.portable.postprocess import check_threshold
from kindof.portable.prompt_inputs import ExamplesLike, TextLike
from kindof.results import Detection
from kindof.system.concurrency import map_threaded
from kindof.system.filesystem import PathLike
from kindof.video.results import Frame
from kindof.video.tracker import Tracker

_MAX_TIMEOUT = 86_400  # seconds


@dataclass(frozen=True)
class TrackingOptions:
    """The validated keyword arguments of `track`."""

    threshold: float | None = None
    stride: int = 1
    appear_after: float = 0.2
    leave_after: float = 2.0
    timeout: float = 15.0

    def __post_init__(self) -> None:
        check_threshold(self.threshold)
        if not isinstance(self.stride, Integral) or self.stride < 1:
            raise KindofError(f"--stride must be a positive integer, not {self.stride}")
        for name, seconds in ("appear-after", self.appear_after), ("leave-after", self.leave_after):
            if not 0 <= seconds < math.inf:
                raise KindofError(f"--{name} must be 0 seconds or more, not {seconds}")
        if not 0 < self.timeout <= _MAX_TIMEOUT:
            raise KindofError(f"--timeout must be over 0 and at most {_MAX_TIMEOUT} s, not {self.timeout}")


def track(
    source: PathLike,
    *,
    model: ModelLike = "coco",
    threshold: float | None = None,
    text: TextLike = None,
    examples: ExamplesLike = None,
    stride: int = TrackingOptions.stride,
    appear_after: float = TrackingOptions.appear_after,
    leave_after: float = TrackingOptions.leave_after,
    timeout: float = TrackingOptions.timeout,
) -> Generator[Frame]:
    """Track objects, yielding a `Frame` at a time. A live source drops frames while the model is busy.

    Args:
        source: A video file, `camera:0` or an `rtsp://` URL.
        model: A `Detector`, or what `Detector.load` takes.
        threshold: The minimum score that starts a track. Defaults to the model's thresholds.
        text: As for `Detector.with_prompts`.
        examples: As for `Detector.with_prompts`.
        stride: Process one frame in this many.
        appear_after: The seconds for which an object must be detected before it is reported.
        leave_after: The seconds without a detection after which its track ends.
        timeout: The seconds to wait for a live source's next frame.

    Raises:
        KindofError: An argument is invalid; or, during iteration, the source is unreadable or times out.
    """
    options = TrackingOptions(threshold, stride, appear_after, leave_after, timeout)
    if not isinstance(source, str | os.PathLike):
        raise KindofError(f"source must be a path, 'camera:0' or an rtsp:// URL, not {type(source)}")
    video = parse_live_source(source) or Path(source).expanduser()
    if isinstance(video, Path) and not video.exists():
        raise make_missing_source_error(source)
    return track_frames(video, load_detector(model).with_prompts(text, examples), options)


def track_frames(video: Path | LiveSource, detector: Detector, options: TrackingOptions) -> Generator[Frame]:
    """Yield the frames of `video`. Open tracks get `left` events even after an error or an interrupt."""
    from kindof.video.reader import read_video  # imports `av`

    tracker = Tracker(options.appear_after, options.leave_after, detector.spec.tracking)
    frame: Frame | None = None

    def flush_tracks() -> Iterator[Frame]:
        events = tracker.end_tracks()
        if frame is not None and events:
            yield replace(frame, frame=None, detections=(), events=events)

    thread_count = detector.lanes if isinstance(video, Path) else 1  # more would add latency to a live source
    try:
        with (
            closing(read_video(video, options.stride, options.timeout, detector.threads)) as frames,
            closing(map_threaded(lambda f: (f, detector.run_model(f.image)), frames, thread_count)) as pairs,
        ):
            for decoded, outputs in pairs:
                result = detector.postprocess(outputs, options.threshold)
                get_low_score = partial(_get_low_score_detections, detector, outputs, options.threshold)
                events = tracker.update_tracks(decoded.time, result.detections, get_low_score)
                frame = Frame(
                    str(video),
                    result.width,
                    result.height,
                    detections=tracker.get_visible_detections(decoded.time, result.width, result.height),
                    source=decoded.image,
                    class_ids=result.class_ids,
                    yolo_ids=result.yolo_ids,
                    group_names=result.group_names,
                    frame=decoded.number,
                    time=decoded.time,
                    events=events + (tracker.end_tracks() if decoded.is_last else ()),
                    utc=decoded.utc,
                )
                yield frame
    except (KindofError, KeyboardInterrupt):
        yield from flush_tracks()
        raise
    yield from flush_tracks()


def _get_low_score_detections(
    detector: Detector, outputs: ImageOutputs, threshold: float | None
) -> tuple[Detection, ...]:
    if threshold is None:
        threshold = min(detector.spec.thresholds.known, detector.spec.thresholds.unknown)
    return detector.postprocess(outputs, detector.spec.tracking.low_score_factor * threshold).detections
