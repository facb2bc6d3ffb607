from kindof import Detection
from kindof.config.tracking import TrackingConfig
from kindof.video.tracker import Tracker


def make_detection(left=0.0, label="dog", score=0.6, top=0.0):
    return Detection((left, top, left + 20, top + 20), score, label, label != "animal", ("animal", label))


def run_tracker(frames, frame_rate=10, low_score=(), **settings):
    """Return each frame's visible detections, and all events as (frame index, kind, track id)."""
    tracker = Tracker(appear_after=0.2, leave_after=2, config=TrackingConfig(**settings))
    visible = []
    events = []
    for index, detections in enumerate(frames):
        new_events = tracker.update_tracks(index / frame_rate, detections, lambda: low_score)
        events += [(index, event.event, event.track) for event in new_events]
        visible.append(tracker.get_visible_detections(index / frame_rate, 1000, 1000))
    return visible, events


def test_label_ignores_noise_and_follows_a_persistent_change():
    labels = ["cat", "dog", "dog"] + ["animal", "dog", "cat", "animal", "dog"] * 6 + ["animal"] * 30
    visible, events = run_tracker([[make_detection(label=label)] for label in labels])
    names = [(detection.label, detection.known, detection.path[-1]) for (detection,) in visible[2:]]
    change_index = names.index(("animal", False, "animal"))
    assert set(names[:change_index]) == {("dog", True, "dog")}
    assert set(names[change_index:]) == {("animal", False, "animal")}
    assert 35 < change_index < 50
    assert events == [(2, "appeared", 1)]


def test_brief_detections_are_not_reported():
    dog = [make_detection()]
    visible, events = run_tracker([dog, [], [], [], dog, dog, [], [], []])
    assert not any(visible)
    assert events == []


def test_track_survives_a_short_gap_and_ends_after_a_long_one():
    dog = [make_detection()]
    frames = [dog] * 5 + [[]] * 15 + [dog] + [[]] * 25 + [dog] * 3
    visible, events = run_tracker(frames, extrapolation_seconds=0.55)
    assert events == [(2, "appeared", 1), (41, "left", 1), (48, "appeared", 2)]
    assert [len(detections) for detections in visible[4:21]] == [1] * 6 + [0] * 10 + [1]


def test_one_miss_does_not_end_a_track_at_a_low_frame_rate():
    dog = [make_detection()]
    _, events = run_tracker([dog, dog, [], dog, [], []], frame_rate=0.2)
    assert events == [(1, "appeared", 1), (5, "left", 1)]


def test_low_score_detection_continues_a_track_but_does_not_start_or_relabel_one():
    low_score = [make_detection(1, "cat", 0.25), make_detection(500, "cat", 0.25)]
    visible, events = run_tracker([[make_detection()]] * 3 + [[]] * 50, low_score=low_score)
    assert events == [(2, "appeared", 1)]
    assert [(d.label, d.score, d.box, d.held) for d in visible[-1]] == [
        ("dog", 0.25, low_score[0].box, False)
    ]


def test_crossing_objects_keep_their_track_ids():
    frames = [[make_detection(10.0 * n), make_detection(205 - 10.0 * n, top=2)] for n in range(21)]
    visible, events = run_tracker(frames)
    assert events == [(2, "appeared", 1), (2, "appeared", 2)]
    assert {(d.track, d.box[1]) for detections in visible for d in detections} == {(1, 0), (2, 2)}
