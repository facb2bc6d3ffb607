"""A multi-object tracker: greedy IoU matching, a constant-velocity model and score-weighted label votes."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from itertools import count
from typing import Literal

import numpy as np

from kindof.config.tracking import TrackingConfig
from kindof.portable.box_ops import Floats, box_iou
from kindof.results import Detection
from kindof.results.drawing import Box
from kindof.video.results import Event, TrackedDetection


class _Track:
    def __init__(self, detection: Detection, time: float, config: TrackingConfig) -> None:
        self.id = 0  # 0 while tentative
        self.first_time = self.last_time = time
        self.last_detection = detection
        self.label_source = detection  # the latest detection with the winning label
        self.hit_balance = 1  # hits minus misses; a tentative track is dropped below 0
        self.miss_count = 0  # consecutive
        self._config = config
        self._velocity = np.zeros(2)  # pixels per second
        self._votes = {_get_label_key(detection): (detection.score, detection)}

    def predict_box(self, time: float) -> Floats:
        return np.array(self.last_detection.box) + np.tile(self._velocity, 2) * (time - self.last_time)

    def add_detection(self, detection: Detection, time: float, should_vote: bool) -> None:
        elapsed = time - self.last_time
        residual = (detection.box - self.predict_box(time)).reshape(2, 2).mean(axis=0)
        self._velocity += residual / (elapsed + self._config.velocity_window_seconds)
        self.last_detection = detection
        self.last_time = time
        self.hit_balance += 1
        self.miss_count = 0
        if should_vote:
            self._add_vote(detection, min(elapsed, self._config.max_vote_step_seconds))

    def _add_vote(self, detection: Detection, elapsed: float) -> None:
        decay = 0.5 ** (elapsed / self._config.vote_half_life_seconds)
        self._votes = {key: (total * decay, source) for key, (total, source) in self._votes.items()}
        total, _ = self._votes.get(_get_label_key(detection), (0, None))
        self._votes[_get_label_key(detection)] = total + detection.score, detection
        best_total, best_source = max(self._votes.values(), key=lambda vote: vote[0])
        current_total, current_source = self._votes[_get_label_key(self.label_source)]
        min_ratio = self._config.relabel_vote_ratio if self.id else 1
        self.label_source = best_source if best_total > current_total * min_ratio else current_source

    def to_detection(self, box: Box) -> TrackedDetection:
        values = {field.name: getattr(self.label_source, field.name) for field in fields(Detection)}
        values |= {"box": box, "score": self.last_detection.score}
        return TrackedDetection(**values, track=self.id, held=self.miss_count > 0)

    def make_event(self, kind: Literal["appeared", "left"]) -> Event:
        time = self.first_time if kind == "appeared" else self.last_time
        return Event(kind, self.id, time, *_get_label_key(self.label_source), self.last_detection.box)


class Tracker:
    """Associates detections across frames. Times are in seconds, so it is independent of the frame rate."""

    def __init__(self, appear_after: float, leave_after: float, config: TrackingConfig) -> None:
        self._appear_after = appear_after
        self._leave_after = leave_after
        self._config = config
        self._tracks: list[_Track] = []
        self._track_ids = count(1)

    def update_tracks(
        self, time: float, detections: Sequence[Detection], get_low_score: Callable[[], Sequence[Detection]]
    ) -> tuple[Event, ...]:
        """Update the tracks with `detections` at `time`. Those of `get_low_score` cannot start a track."""
        for track in self._tracks:
            track.miss_count += 1
        unmatched = self._match_tracks([t for t in self._tracks if t.id], detections, time)
        unmatched = self._match_tracks([t for t in self._tracks if not t.id], unmatched, time)
        if missed_tracks := [t for t in self._tracks if t.id and t.miss_count]:
            candidates = get_low_score()
            max_ious = box_iou(_stack_boxes(candidates), _stack_boxes(detections)).max(axis=1, initial=0)
            distinct = [d for i, d in enumerate(candidates) if max_ious[i] <= self._config.duplicate_iou]
            self._match_tracks(missed_tracks, distinct, time, is_low_score=True)

        events = []
        tracks = self._tracks + [_Track(detection, time, self._config) for detection in unmatched]
        self._tracks = []
        for track in tracks:
            if not track.id and track.miss_count:
                track.hit_balance -= 1
            elif not track.id and round(time - track.first_time, 6) >= self._appear_after:
                track.id = next(self._track_ids)
                events.append(track.make_event("appeared"))
            has_expired = time - track.last_time > self._leave_after
            if track.id and has_expired and track.miss_count >= self._config.min_misses:
                events.append(track.make_event("left"))
            elif track.hit_balance >= 0:
                self._tracks.append(track)
        return tuple(events)

    def get_visible_detections(self, time: float, width: int, height: int) -> tuple[TrackedDetection, ...]:
        """Return the confirmed tracks at `time`, clipped to the frame, by descending score."""
        visible = []
        for track in self._tracks:
            box = track.predict_box(time).clip(0, [width, height] * 2).round(2)
            is_recent = time - track.last_time <= self._config.extrapolation_seconds
            if track.id and is_recent and (box[2:] > box[:2]).all():
                visible.append(track.to_detection(tuple(box.tolist())))
        return tuple(sorted(visible, key=lambda detection: -detection.score))

    def end_tracks(self) -> tuple[Event, ...]:
        """Remove all tracks, and return a `left` event for each confirmed one."""
        events = tuple(track.make_event("left") for track in self._tracks if track.id)
        self._tracks = []
        return events

    def _match_tracks(
        self, tracks: list[_Track], detections: Sequence[Detection], time: float, is_low_score: bool = False
    ) -> list[Detection]:
        """Greedily assign `detections` to `tracks`, and return the unmatched detections."""
        if not tracks or not detections:
            return list(detections)
        margin = self._config.box_margin
        boxes = _expand_boxes(_stack_boxes(detections), margin)
        moving_boxes = _expand_boxes(np.array([track.predict_box(time) for track in tracks]), margin)
        stopped_boxes = _expand_boxes(_stack_boxes([track.last_detection for track in tracks]), margin)
        ious = np.maximum(box_iou(moving_boxes, boxes), box_iou(stopped_boxes, boxes))
        is_same = [[_get_label_key(t.label_source) == _get_label_key(d) for d in detections] for t in tracks]
        affinity = np.where(is_same, ious + self._config.same_label_bonus, ious)
        affinity[ious < (self._config.low_score_min_iou if is_low_score else self._config.min_iou)] = 0
        unmatched = dict(enumerate(detections))
        while affinity.any():
            row, column = divmod(int(affinity.argmax()), len(detections))
            tracks[row].add_detection(unmatched.pop(column), time, should_vote=not is_low_score)
            affinity[row] = affinity[:, column] = 0
        return list(unmatched.values())


def _get_label_key(detection: Detection) -> tuple[str, bool]:
    return detection.label, detection.known


def _stack_boxes(detections: Sequence[Detection]) -> Floats:
    return np.array([detection.box for detection in detections], dtype=float).reshape(-1, 4)


def _expand_boxes(boxes: Floats, fraction: float) -> Floats:
    margin = fraction * (boxes[:, 2:] - boxes[:, :2])
    return boxes + np.hstack([-margin, margin])
