"""Tracks one video, reports its frames and writes its annotated copy."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from kindof.data.sources import LiveSource
from kindof.errors import KindofError
from kindof.inference.detector import Detector
from kindof.results.drawing import DrawingOptions
from kindof.system.concurrency import consume_in_background
from kindof.system.progress import log, track_progress
from kindof.video import Frame, TrackingOptions, track_frames
from kindof.video.reader import count_frames
from kindof.video.writer import VideoWriter


def predict_video(
    video: Path | LiveSource,
    annotated_path: Path | None,
    detector: Detector,
    options: TrackingOptions,
    report_frame: Callable[[Frame], None],
    drawing: DrawingOptions,
    labels: Collection[str] | None,
) -> None:
    """Call `report_frame` for each frame of `video`, and encode `annotated_path` in the background.

    With `labels`, only the detections and the events that have one of those are kept.
    """

    def select_labels(frame: Frame) -> Frame:
        if labels is None:
            return frame
        events = tuple(event for event in frame.events if event.label in labels)
        return replace(frame[[item.label in labels for item in frame]], events=events)

    with ExitStack() as stack:
        frames = stack.enter_context(closing(track_frames(video, detector, options)))
        write_frame = None
        if annotated_path:
            writer = VideoWriter(annotated_path, isinstance(video, LiveSource), detector.threads, drawing)
            stack.callback(writer.close)
            write_frame = stack.enter_context(consume_in_background(writer.write))
        try:
            for frame in _with_progress(map(select_labels, frames), video, options.stride):
                report_frame(frame)
                if write_frame and frame.frame is not None:
                    write_frame(frame)
        except (KeyboardInterrupt, KindofError) as error:
            # If it was raised outside `frames`, open tracks must still end.
            report_frame(select_labels(frames.throw(error)))
            raise


def _with_progress(frames: Iterator[Frame], video: Path | LiveSource, stride: int) -> Iterator[Frame]:
    """Yield `frames`, with a progress bar if `video` is a file, or logging their events if it is live."""
    if isinstance(video, Path):
        frame_count = math.ceil(count_frames(video) / stride)
        return track_progress(frames, "Tracking", frame_count) if frame_count else frames
    log.info("Watching %s. Ctrl-C stops.", video)
    return map(_log_events, frames)


def _log_events(frame: Frame) -> Frame:
    for event in frame.events:
        name = event.label if event.known else f"unknown {event.label}"
        log.info("%.1f s: %s #%d %s", event.time, name, event.track, event.event)
    return frame
