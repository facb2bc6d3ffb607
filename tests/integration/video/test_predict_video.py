import json
import os
import threading
import weakref
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pytest
from PIL import Image
from support.videos import (
    RED,
    RedBoxDetector,
    decode_video,
    list_events,
    make_frame_image,
    read_json_lines,
    write_video,
)

import kindof
from kindof import Detector, KindofError
from kindof.data import read_predictions
from kindof.results.drawing import UNKNOWN_COLOR
from kindof.system import distributed, progress


def test_video_produces_json_lines_events_and_an_annotated_video(run_predict, walk_video):
    exit_code, _, stderr = run_predict("walk.mp4 --out out --leave-after 0.45")
    lines = read_json_lines("out/predictions.jsonl")
    assert exit_code == 0
    assert "Found 0 known and 1 unknown objects in 20 frames of 1 video." in stderr
    assert [(line["frame"], line["time"]) for line in lines] == [(n, n / 10) for n in range(20)]
    assert list_events(lines) == [(5, "appeared", 1, 0.3), (17, "left", 1, 1.2)]
    common_fields = {"box": [20, 8, 44, 24], "label": "animal", "known": False, "track": 1}
    assert lines[5] == {
        "image": "walk.mp4",
        "frame": 5,
        "time": 0.5,
        "width": 96,
        "height": 64,
        "detections": [common_fields | {"score": 0.8, "path": ["animal"], "held": False}],
        "events": [common_fields | {"event": "appeared", "time": 0.3}],
        "settings": lines[0]["settings"],
    }
    (extrapolated,) = lines[8]["detections"]
    assert extrapolated["held"]
    assert extrapolated["box"] == pytest.approx([32, 8, 56, 24], abs=1.5)
    assert read_predictions("out/predictions.jsonl")[5][0].box == (20, 8, 44, 24)

    annotated = decode_video(Path("out/walk.mp4"))
    assert [time for time, _ in annotated] == [n / 10 for n in range(20)]
    box_color = Image.new("RGB", (1, 1), UNKNOWN_COLOR).getpixel((0, 0))
    has_box = [(abs(np.array(image, int) - box_color).max(axis=2) < 30).any() for _, image in annotated]
    assert has_box[:13] == [False] * 5 + [True] * 8
    assert annotated[4][1].getpixel((28, 16)) == pytest.approx(RED, abs=5)


def test_stride_and_variable_frame_rate_preserve_timestamps(run_predict, tmp_path):
    write_video(tmp_path / "a.mkv", [make_frame_image()] * 7, times_ms=[500, 533, 570, 900, 1400, 1410, 3000])
    run_predict("a.mkv --out out --stride 2")
    lines = read_json_lines("out/predictions.jsonl")
    assert [(line["frame"], line["time"]) for line in lines] == [(0, 0), (2, 0.07), (4, 0.9), (6, 2.5)]
    assert [time for time, _ in decode_video(Path("out/a.mp4"))] == [0, 0.07, 0.9, 2.5]
    assert list_events(lines) == [(4, "appeared", 1, 0), (6, "left", 1, 2.5)]


@pytest.mark.parametrize(("size", "encoded_size"), [((97, 63), (98, 64)), ((1, 1), (2, 2))])
def test_odd_frame_size_is_rounded_up_in_the_annotated_video(run_predict, tmp_path, size, encoded_size):
    write_video(tmp_path / "a.mkv", [make_frame_image(size=size)] * 2, codec="ffv1", pixel_format="yuv444p")
    assert run_predict("a.mkv --out out")[0] == 0
    assert [(line["width"], line["height"]) for line in read_json_lines("out/predictions.jsonl")] == [
        size
    ] * 2
    assert [image.size for _, image in decode_video(Path("out/a.mp4"))] == [encoded_size] * 2


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", None)])
def test_truncated_video_yields_its_readable_frames_and_is_reported(run_predict, tmp_path, name, options):
    noise = np.random.default_rng(0).integers(60, size=(40, 64, 96, 1), dtype=np.uint8)
    images = [Image.fromarray(make_frame_image() + frame_noise // 2) for frame_noise in noise]
    video = write_video(tmp_path / name, images, options=options)
    os.truncate(video, video.stat().st_size // 2)
    exit_code, _, stderr = run_predict(f"{name} --out out")
    lines = read_json_lines("out/predictions.jsonl")
    assert exit_code == 1
    assert 15 <= len(lines) <= 20
    assert f"{name}: damaged or truncated; only {len(lines)} frames could be read" in stderr
    assert [event[:2] for event in list_events(lines)] == [(2, "appeared"), (len(lines) - 1, "left")]
    assert len(decode_video(Path("out/a.mp4"))) == len(lines)


def test_directory_with_images_videos_and_invalid_files(run_predict, tmp_path):
    for name in "in/a.mov", "in/a.mp4", "in/b/a.MP4", "in/truncated.mp4":
        write_video(tmp_path / name, [make_frame_image()] * 3)
    os.truncate("in/truncated.mp4", 500)
    make_frame_image().save("in/a.jpg")
    Path("in/empty.mp4").touch()
    Path("in/codec.mp4").write_bytes(Path("in/a.mp4").read_bytes().replace(b"avc1", b"zzzz"))
    with av.open("in/audio.mkv", "w") as container:
        stream = container.add_stream("flac", rate=8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
        silence.sample_rate = 8000
        silence.pts = 0
        container.mux(stream.encode(silence) + stream.encode(None))
    exit_code, _, stderr = run_predict("in --out out")
    assert exit_code == 1
    assert "truncated.mp4: damaged, or not a supported video" in stderr
    assert "empty.mp4: damaged, or not a supported video" in stderr
    assert "codec.mp4: FFmpeg has no decoder" in stderr
    assert "audio.mkv: it has no video stream" in stderr
    assert "4 unknown objects in 1 image and 9 frames of 3 videos." in stderr
    output_names = {path.relative_to("out").as_posix() for path in Path("out").rglob("*.*")}
    assert output_names == {"a.jpg", "a.mp4", "a-2.mp4", "b/a.mp4", "predictions.jsonl"}
    assert [line.get("frame") for line in read_json_lines("out/predictions.jsonl")] == [None, *[0, 1, 2] * 3]


def test_interrupted_image_run_resumes_in_order(tmp_path):
    for index in range(8):
        make_frame_image(8 * index).save(tmp_path / f"{index}.png")
    (tmp_path / "3.png").write_text("invalid")
    output_directory = tmp_path / "out"

    def interrupt_at_fifth_image(detections):
        assert (output_directory / Path(detections.image).with_suffix(".jpg").name).is_file()
        if detections.image.endswith("4.png"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kindof.predict(tmp_path, model=RedBoxDetector(), out=output_directory, each=interrupt_at_fifth_image)
    detector = RedBoxDetector()
    summary = kindof.predict(tmp_path, model=detector, out=output_directory, resume=True)
    lines = read_json_lines(output_directory / "predictions.jsonl")
    assert [line["detections"][0]["box"][0] for line in lines] == [0, 8, 16, 32, 40, 48, 56]
    assert (summary.images, len(summary.problems), detector.call_count) == (7, 1, 4)


def test_outputs_need_overwrite_and_sources_are_never_overwritten(run_predict, walk_video):
    original = walk_video.read_bytes()
    Path("out").mkdir()
    Path("out/walk.mp4").write_text("user data")
    assert "walk.mp4 already exists" in run_predict("walk.mp4 --out out")[2]
    assert Path("out/walk.mp4").read_text() == "user data"
    Path("out/walk.mp4").unlink()
    Path("out/walk.mp4").hardlink_to(walk_video)
    assert "both read and written" in run_predict("walk.mp4 --out out --overwrite")[2]
    Path("out/walk.mp4").unlink()
    assert run_predict("walk.mp4 --out out --overwrite")[0] == 0
    assert "both read and written" in run_predict("walk.mp4 --out . --overwrite")[2]
    assert "both read and written" in run_predict("walk.mp4 --json walk.mp4 --overwrite")[2]
    assert walk_video.read_bytes() == original
    assert "of 1 video." in run_predict(". --out out --overwrite")[2]  # the annotated video is not an input


@pytest.mark.parametrize("origin", ["model", "callback"])
def test_interrupt_ends_all_tracks_and_leaves_a_playable_video(walk_video, tmp_path, origin):
    def interrupt_if(condition):
        if condition:
            raise KeyboardInterrupt

    thread_count = threading.active_count()
    with pytest.raises(KeyboardInterrupt):  # raised while the object is undetected
        kindof.predict(
            walk_video,
            model=RedBoxDetector(lambda index: interrupt_if(origin == "model" and index == 9)),
            out=tmp_path / "out",
            each=lambda frame: interrupt_if(origin == "callback" and frame.frame == 8),
        )
    lines = read_json_lines(tmp_path / "out/predictions.jsonl")
    assert [line["frame"] for line in lines] == [*range(9), None]
    assert list_events(lines) == [(5, "appeared", 1, 0.3), (None, "left", 1, 0.7)]
    assert len(decode_video(tmp_path / "out/walk.mp4")) == (9 if origin == "model" else 8)
    assert threading.active_count() == thread_count


def test_processed_frames_are_released(tmp_path):
    references = []
    live_counts = []

    def count_live_frames(frame):
        references.append(weakref.ref(frame.source))
        live_counts.append(sum(reference() is not None for reference in references))

    video = write_video(tmp_path / "a.mp4", [make_frame_image()] * 40)
    kindof.predict(video, model=RedBoxDetector(), out=tmp_path / "out", each=count_live_frames)
    assert len(live_counts) == 40
    assert max(live_counts) <= 4


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("walk.mp4 --stride 0", "--stride must be"),
        ("walk.mp4 --appear-after nan", "--appear-after must be"),
        ("walk.mp4 --timeout 0", "--timeout must be"),
        ("walk.mp4 --out out --resume", "run videos without --resume"),
        ("walk.mp4 camera:0", "camera:0 is live"),
        ("0", "a camera is camera:0"),
        ("https://me:secret@example.invalid/a.mp4", "https://example.invalid: the only URLs read"),
        ("rtsp//me:secret@example.invalid/a", "kindof: example.invalid: no such file"),
        ("rtsp//example.invalid/secret", "kindof: example.invalid: no such file"),
    ],
)
def test_invalid_arguments_print_one_line(run_predict, walk_video, arguments, expected_message):
    exit_code, stdout, stderr = run_predict(arguments)
    assert (exit_code, stdout, len(stderr.splitlines())) == (1, "", 1)
    assert expected_message in stderr


def test_video_is_rejected_under_torchrun(run_predict, walk_video, monkeypatch):
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(distributed, "run_on_main_process", lambda function: function())
    monkeypatch.setattr(distributed, "is_main_process", lambda: True)
    assert "run videos without torchrun" in run_predict("walk.mp4")[2]


def test_json_lines_reach_stdout_while_a_progress_bar_is_shown(run_predict, walk_video, monkeypatch):
    monkeypatch.setattr(type(progress.console), "is_terminal", True)
    _, stdout, _ = run_predict("walk.mp4")
    assert [json.loads(line)["frame"] for line in stdout.splitlines()] == list(range(20))


def test_threads_option_limits_the_compiled_graphs(monkeypatch):
    from kindof.runtime import openvino_cpu, openvino_engine

    thread_limits = []
    assert openvino_cpu.get_thread_settings(1) == {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}

    def record_graph(*_, threads, **__):
        thread_limits.append(threads)
        return Mock()

    monkeypatch.setattr(openvino_engine, "CompiledGraph", record_graph)
    assert Detector.load(device="cpu", threads=3).threads == 3
    assert thread_limits == [3, 3]
    with pytest.raises(KindofError, match="threads must be 1 or more"):
        Detector.load(threads=0)
