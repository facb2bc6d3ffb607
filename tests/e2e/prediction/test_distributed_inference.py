"""`predict`, `discover` and `eval` on two worker processes. Run as a script, this file is the worker."""

import io
import json
import os
import shutil
import signal
import sys
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.discovery import FOX, PIZZA, FlatColorDetector, write_image
from support.launcher import launch_torchrun, wait_for_output
from support.samples import make_shape_images, write_coco, write_files

import kindof
from kindof import Detector, KindofError
from kindof.cli import run_command
from kindof.system import distributed

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")

IMAGES = sorted(f"data/{index}.png" for index in range(21))
COMMANDS = {
    "predict": "predict data broken.jpg --out {out}/predicted --resume",
    "rejected": "predict data --out {out}/predicted",
    "print": "predict data",
    "discover": "discover data broken.jpg --out {out}/discovered --threshold 0 --min-size 2",
    "eval": "eval data --json {out}/eval.json",
}


def run_commands(model, output_directory, on_start=lambda name: None):
    """Return each command's exit status, stdout and stderr, and the results of a synthetic `discover`."""
    report = {}
    for name, command_line in COMMANDS.items():
        on_start(name)
        arguments = [*command_line.format(out=output_directory).split(), f"--model={model}", "--device=cpu"]
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            status = run_command(arguments)
        report[name] = {"status": status, "stdout": stdout.getvalue(), "stderr": stderr.getvalue()}
    detector = FlatColorDetector("stub-model")
    kindof.discover("synthetic/foxes", f"{output_directory}/synthetic", model=detector)
    discovery = kindof.discover("synthetic", f"{output_directory}/synthetic", model=detector)
    group_sizes = [len(group.members) for group in discovery.groups]
    return report | {"group_sizes": group_sizes, "stub_call_count": detector.call_count}


def read_prediction_lines(output_directory):
    return Path(output_directory, "predicted/predictions.jsonl").read_text().splitlines()


def run_worker(model):
    """Run the commands. In the first attempt, rank 1 is killed during the second round of eight images."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    rank = distributed.get_rank()
    run_model = Detector.run_model
    images_by_command = {}

    def record_and_run_model(detector, image):
        processed_images = images_by_command[next(reversed(images_by_command))]
        if (attempt, rank, len(processed_images)) == (0, 1, 6):
            while len(read_prediction_lines("two")) < 8:  # rank 0 may still be writing the previous round
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        processed_images.append(str(image).removeprefix(f"{Path.cwd()}/"))
        return run_model(detector, image)

    Detector.run_model = record_and_run_model
    if (attempt, rank) == (1, 0):
        time.sleep(1)  # so that rank 1 first reads the stale address of the previous attempt
    report = run_commands(model, "two", lambda name: images_by_command.setdefault(name, []))
    try:
        kindof.discover(
            "synthetic", "two/synthetic", model=FlatColorDetector("stub-model"), threshold=rank / 2
        )
    except KindofError as error:
        report["mismatch_error"] = str(error)
    write_files(Path(), {f"{rank}.json": report | {"attempt": attempt, "images": images_by_command}})


@pytest.fixture(scope="module")
def runs(tmp_path_factory, shapes_model):
    """The reports of a `single` process that writes `root/one`, and of `workers` that write `root/two`."""
    root = tmp_path_factory.mktemp("distributed")
    write_coco(root / "data", make_shape_images(len(IMAGES), seed=5))
    write_files(root, {"broken.jpg": "text", "stub-model/model.safetensors": b"weights"})
    for index in range(5):
        write_image(root / f"synthetic/foxes/{index}.png", (FOX, index, 10))
    for index in range(4):
        write_image(root / f"synthetic/pizzas/{index}.png", (PIZZA, 10 + index, 50))
    shutil.copy(root / "synthetic/foxes/0.png", root / "synthetic/copy.png")
    with chdir(root):
        single = run_commands(shapes_model, "one")
    wait_for_output(launch_torchrun(__file__, shapes_model, options=["--max-restarts=1"], cwd=root))
    workers = [json.loads((root / f"{rank}.json").read_text()) for rank in range(2)]
    return SimpleNamespace(root=root, single=single, workers=workers)


def read_visible_files(directory):
    paths = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    return {path.as_posix(): (directory / path).read_bytes() for path in paths if str(path)[0] != "."}


def test_restarted_workers_write_same_output_as_single_process(runs):
    first, second = runs.workers
    records = [json.loads(line) for line in read_prediction_lines(runs.root / "two")]
    assert [record["image"] for record in records] == IMAGES
    assert sum(detection["known"] for record in records for detection in record["detections"]) >= len(IMAGES)
    files = read_visible_files(runs.root / "two/predicted")
    assert len(files) == len(IMAGES) + 1
    assert files == read_visible_files(runs.root / "one/predicted")
    # The second attempt processes only the remaining images, but its totals include all of them.
    assert first["attempt"] == 1
    assert first["images"]["predict"] == IMAGES[8::2]
    assert second["images"]["predict"] == [*IMAGES[9::2], "broken.jpg"]
    (totals,) = [line for line in runs.single["predict"]["stderr"].splitlines() if "in 21 images" in line]
    assert totals in first["predict"]["stderr"]


def test_only_main_process_prints_and_reports_unreadable_image(runs):
    first, second = runs.workers
    assert [json.loads(line)["image"] for line in first["print"]["stdout"].splitlines()] == IMAGES
    assert first["print"] == runs.single["print"]
    for name in ("predict", "discover"):
        assert (first[name]["status"], first[name]["stderr"].count("broken.jpg: not an image")) == (1, 1)
    for name in ("predict", "print", "discover", "eval"):
        assert second[name] == {"status": 0, "stdout": "", "stderr": ""}


def test_invalid_arguments_stop_every_worker(runs):
    for report in runs.workers:
        assert (report["rejected"]["status"], report["images"]["rejected"]) == (1, [])
        assert "already exists" in report["rejected"]["stderr"]
        assert "models or options differ" in report["mismatch_error"]


@pytest.mark.parametrize("command", ["print", "eval"])
def test_each_image_is_processed_by_one_worker(runs, command):
    first, second = (report["images"][command] for report in runs.workers)
    assert (len(first), sorted(first + second)) == (11, IMAGES)


def test_distributed_evaluation_matches_single_process(runs):
    expected, actual = (json.loads((runs.root / name / "eval.json").read_text()) for name in ("one", "two"))
    assert actual == expected
    assert actual["images"] == len(IMAGES)
    assert actual["map"] > 0.5


def test_distributed_discovery_matches_single_process(runs):
    for name in ("discovered", "synthetic"):
        files = read_visible_files(runs.root / "two" / name)
        assert "sheets/group-001.jpg" in files
        assert files == read_visible_files(runs.root / "one" / name)
    reports = runs.single, *runs.workers
    assert [report["group_sizes"] for report in reports] == [[5, 4]] * 3
    # Neither the images of the previous run nor their duplicate are processed again.
    assert [report["stub_call_count"] for report in reports] == [9, 5, 4]


if __name__ == "__main__":
    run_worker(sys.argv[1])
