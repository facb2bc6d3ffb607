"""`predict` never replaces an input, keeps no truncated output, and resumes correctly."""

import json
import os
import sys
from pathlib import Path

import pytest
from support.videos import RedBoxDetector, make_frame_image, write_walk_video

from kindof import KindofError, predict
from kindof.results.image_files import is_complete_image


@pytest.fixture(autouse=True)
def input_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for name in "ab":
        make_frame_image().save(f"in/{name}.jpg")


def run_predict(**options):
    processed = []
    summary = predict("in", model=RedBoxDetector(), out="out", each=processed.append, **options)
    return summary, [Path(detections.image).name for detections in processed]


def read_records():
    return [json.loads(line) for line in Path("out/predictions.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize(
    ("source", "output"), [("a.jpg", "a.jpg"), ("a.jpg", "predictions.jsonl"), ("v.MP4", "v.mp4")]
)
def test_output_linked_to_input_is_rejected(link, source, output):
    write_walk_video(Path("in/v.mp4")).rename("in/v.MP4")
    original = Path("in", source).read_bytes()
    Path("out").mkdir()
    link(Path("in", source).absolute(), Path("out", output))
    with pytest.raises(KindofError, match="both read and written"):
        run_predict(overwrite=True)
    assert Path("out", output).read_bytes() == original


def test_existing_output_that_differs_from_input_by_case_is_rejected():
    make_frame_image().save("in/a.JPG")
    with pytest.raises(KindofError, match="both read and written"):
        predict("in/a.JPG", model=RedBoxDetector(), out="in", overwrite=True)


def test_input_linked_to_previous_output_is_rejected():
    run_predict()
    Path("in/c.jpg").symlink_to(Path("out/a.jpg").absolute())
    with pytest.raises(KindofError, match="both read and written"):
        run_predict(overwrite=True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_full_disk_leaves_no_truncated_image_and_is_reported():
    import resource

    run_predict()  # so that imports write no bytecode under the limit
    for path in Path("out").iterdir():
        path.unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    errors = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kindof.inference.batch.log.warning", lambda *arguments: errors.append(arguments))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            summary, _ = run_predict()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(summary.problems) == len(errors) == 2
    assert "not enough disk space" in summary.problems[0]
    assert [path.name for path in Path("out").iterdir()] == ["predictions.jsonl"]
    assert run_predict(resume=True)[1] == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize("length", [0, 700])
def test_resume_redraws_truncated_image(length):
    run_predict()
    os.truncate("out/a.jpg", length)
    run_predict(resume=True)
    assert is_complete_image(Path("out/a.jpg"))
    assert len(read_records()) == 2


@pytest.mark.parametrize("has_digest", [True, False])
def test_resume_replaces_result_of_edited_image(has_digest):
    run_predict()
    if not has_digest:
        lines = [json.dumps(record | {"digest": None}) + "\n" for record in read_records()]
        Path("out/predictions.jsonl").write_text("".join(lines))
    make_frame_image(left=None).save("in/a.jpg")
    edit_time = 0 if has_digest else Path("out/predictions.jsonl").stat().st_mtime + 1
    os.utime("in/a.jpg", (edit_time, edit_time))
    summary, processed = run_predict(resume=True)
    assert (processed, summary.images, summary.unknown) == (["a.jpg"], 2, 1)
    assert [len(record["detections"]) for record in read_records()] == [1, 0]
    assert run_predict(resume=True)[1] == []


@pytest.mark.parametrize(("classes", "expected_count"), [("living thing", 1), ("dog", 0)])
def test_classes_select_tracks_and_events_of_video(classes, expected_count):
    frames = []
    video = write_walk_video(Path("v.mp4"))
    summary = predict(video, model=RedBoxDetector(), classes=classes, each=frames.append)
    assert summary.unknown == max(map(len, frames)) == expected_count
