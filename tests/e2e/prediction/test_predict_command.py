"""`kindof predict`: output files, overwriting, resuming and invalid arguments."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support.samples import make_shape_images, write_files

from kindof import Detector, KindofError, predict
from kindof.cli import run_command


@pytest.fixture(scope="module")
def detector(shapes_model):
    return Detector.load(shapes_model, device="cpu")


@pytest.fixture
def run_cli(shapes_model, shapes_data, tmp_path, monkeypatch, capsys):
    """A function that runs a command in `tmp_path`, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command_line(line):
        arguments = [argument.format(model=shapes_model, data=shapes_data) for argument in line.split()]
        return run_command(arguments), *capsys.readouterr()

    return run_command_line


def test_predict_writes_annotated_copy_and_line_for_each_readable_image(run_cli, tmp_path):
    readable_paths = ["in/a/x.JPG", "in/a/x.png", "in/b/[é] x.jpg"]
    write_files(tmp_path, dict.fromkeys(readable_paths, (40, 30)) | {"in/a/broken.jpg": "text"})
    status, _, errors = run_cli("predict in --model {model} --out out")
    assert status == 1
    assert "broken.jpg: not an image" in errors
    annotated_paths = sorted(path.relative_to("out").as_posix() for path in Path("out").rglob("*.jpg"))
    assert annotated_paths == ["a/x-2.jpg", "a/x.jpg", "b/[é] x.jpg"]
    lines = [json.loads(line) for line in (tmp_path / "out/predictions.jsonl").read_text().splitlines()]
    assert [(line["image"], line["width"], line["height"]) for line in lines] == [
        (name, 40, 30) for name in readable_paths
    ]


def test_predict_requires_overwrite_flag_and_never_overwrites_source(run_cli, tmp_path):
    write_files(tmp_path, {"in/a.jpg": (40, 30), "out/a.jpg": "mine"})
    original = (tmp_path / "in/a.jpg").read_bytes()
    assert "already exists" in run_cli("predict in --model {model} --out out")[2]
    assert (tmp_path / "out/a.jpg").read_text() == "mine"
    assert run_cli("predict in --model {model} --out out --overwrite")[0] == 0
    assert "both read and written" in run_cli("predict in --model {model} --out in --overwrite")[2]
    assert (tmp_path / "in/a.jpg").read_bytes() == original
    for _ in range(2):  # the second run must not read the annotated images as input
        assert "in 1 image." in run_cli("predict in --model {model} --out in/found --overwrite")[2]


def test_overwrite_deletes_stale_plot_of_redrawn_image(run_cli, tmp_path):
    write_files(
        tmp_path, {"in/a.jpg": (40, 30), "out/a.profiles.png": "old", "out/b.profiles.png": "another's"}
    )
    assert "a.profiles.png already exists" in run_cli("predict in --model {model} --out out")[2]
    assert run_cli("predict in --model {model} --out out --overwrite")[0] == 0
    assert {file.name for file in tmp_path.glob("out/*")} == {"a.jpg", "b.profiles.png", "predictions.jsonl"}


@pytest.fixture
def image_directory(tmp_path):
    (tmp_path / "in").mkdir()
    for name, (image, _) in zip("abé", make_shape_images(3, seed=3), strict=True):
        image.save(tmp_path / "in" / f"{name}.png")
    return tmp_path / "in"


def test_predictions_file_is_flushed_per_image_and_locked(detector, image_directory, tmp_path):
    file = tmp_path / "p.jsonl"
    counts = []

    def check_predictions_file(_):
        counts.append(file.read_text().count("\n"))
        if sys.platform != "win32":
            with pytest.raises(KindofError, match="another run is writing"):
                predict(image_directory, model=detector, json_file=file, overwrite=True)

    predict(image_directory, model=detector, json_file=file, each=check_predictions_file)
    assert counts == [1, 2, 3]


@pytest.mark.parametrize(
    ("complete_lines", "extra_bytes"), [(0, 0), (0, 4), (1, 0), (1, 50), (2, -1), (3, 0)]
)
def test_resume_continues_after_last_complete_line(
    detector, image_directory, tmp_path, complete_lines, extra_bytes
):
    options = {
        "model": detector,
        "out": image_directory / "out",
        "json_file": tmp_path / "p.jsonl",
        "resume": True,
    }
    uninterrupted = predict(image_directory, **options)
    lines = (tmp_path / "p.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "p.jsonl").write_bytes(
        b"".join(lines[:complete_lines]) + b"".join(lines[complete_lines:])[:extra_bytes]
    )
    reprocessed = []
    assert predict(image_directory, **options, each=reprocessed.append) == uninterrupted
    assert (uninterrupted.images, uninterrupted.known, len(reprocessed)) == (3, 6, 3 - complete_lines)
    assert (tmp_path / "p.jsonl").read_bytes() == b"".join(lines)


def test_resume_draws_missing_copies_and_adds_new_images(run_cli, image_directory, tmp_path):
    run_cli("predict in/a.png in/b.png --model {model} --out out")
    annotated_image = (tmp_path / "out/a.jpg").read_bytes()
    (tmp_path / "out/a.jpg").unlink()
    (tmp_path / "out/b.jpg").write_bytes(b"kept\xff\xd9")
    assert "in 3 images" in run_cli("predict in --model {model} --out out --resume")[2]
    assert [(tmp_path / "out" / name).read_bytes() for name in ("a.jpg", "b.jpg")] == [
        annotated_image,
        b"kept\xff\xd9",
    ]
    lines = (tmp_path / "out/predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["image"] for line in lines] == ["in/a.png", "in/b.png", "in/é.png"]


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("in --model {model} --json p.jsonl --threshold 0.1", "line 1 is from another model or other"),
        ("in --model {model} --json p.jsonl --profiles", "line 1 is from another model or other"),
        ("in --model other --json p.jsonl --pytorch", "line 1 is from another model or other"),
        ("in/a.png --model {model} --json p.jsonl", "line 2 is for in/b.png, which is not among"),
        ("in --model {model} --json notes.txt", "line 1 is not a valid prediction"),
        ("in --model {model} --out mine", "a.jpg already exists"),
    ],
)
def test_resume_rejects_mismatched_run_without_modifying_files(
    run_cli, shapes_model, image_directory, tmp_path, line, expected_message
):
    spec = shutil.copytree(shapes_model, tmp_path / "other") / "model.json"
    spec.write_text(spec.read_text().replace('"red"', '"pink"'))
    write_files(tmp_path, {"notes.txt": "mine", "mine/a.jpg": "mine"})
    run_cli("predict in --model {model} --json p.jsonl")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    status, _, errors = run_cli(f"predict {line} --resume")
    assert status == 1 and expected_message in errors
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


def test_evaluating_predictions_file_equals_evaluating_model(run_cli, tmp_path):
    _, lines, _ = run_cli("predict {data}/test --model {model} --threshold 0")
    (tmp_path / "p.jsonl").write_text(lines)
    file_report = json.loads(run_cli("eval {data} --predictions p.jsonl --classes red,blue --json -")[1])
    status, table, _ = run_cli("eval {data} --model {model} --json r.json --against p.jsonl")
    assert json.loads((tmp_path / "r.json").read_text())["against"] == {
        "map": {"value": 0, "low": 0, "high": 0}
    }
    assert status == 0
    assert file_report["per_class"] == json.loads((tmp_path / "r.json").read_text())["per_class"]
    assert "'test' split, 20 images, standard protocol" in table


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("predict missing.jpg --model {model}", "missing.jpg: no such file"),
        ("predict {data} --model {model} --threshold 50", "from 0 to 1"),
        ("predict {data} --model {model} --threshold high", "threshold"),
        ("predict {data} --model {model} --size 5", "from 70 to 1400"),
        ("predict {data} --model {model} --device tpu", "no device 'tpu'"),
        ("predict {data} --model cooc", "no model 'cooc'"),
        ("predict {data} --model {data}", "no model.json"),
        ("predict {data} --model {model} --json .", "is a directory"),
        ("predict {data} --model {model} --resume", "add --out or --json"),
        ("predict {data} --model {model} --out o --resume --overwrite", "give one of them"),
        ("train {data}", "--out"),
        ("train . --out m", "not a data set"),
        ("train {data} --out {model}", "already holds a model"),
        ("train {data} --out m --epochs 0", "epochs"),
        ("train {data} --out m --recipe yolo", "give default, strict"),
        ("train {data} --out m --split dev", "no split 'dev'"),
        ("train {data} --out m --backbone {data}", "backbone"),
        ("train {data} --out m --proposals maskcut", "no proposals 'maskcut'"),
        ("train {data} --out m --unlabelled nowhere", "nowhere: no such file"),
        ("train {data} --out m --show-mined {data}", "not an empty directory"),
        ("eval {data} --model {model} --against missing.jsonl", "missing.jsonl: No such file"),
        ("eval {data}", "either --model"),
        ("eval {data} --model {model} --classes green", "no class 'green'"),
        ("detect", "detect"),
    ],
)
def test_invalid_arguments_print_one_error_line(run_cli, tmp_path, line, expected_message):
    status, output, errors = run_cli(line)
    (message,) = [line for line in errors.splitlines() if line.startswith("kindof: ")]
    assert (status > 0, output, errors.splitlines()[-1]) == (True, "", message)
    assert expected_message in message
    assert not list(tmp_path.iterdir())
