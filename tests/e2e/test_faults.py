"""Fault injection: SIGKILL, full disks, corrupt files and no network."""

import json
import os
import pickle
import shutil
import signal
import socket
from functools import partial
from multiprocessing import forkserver
from pathlib import Path
from random import Random
from zipfile import ZipFile

import pytest
from support.faults import choose_kill_points, flip_bit, read_files, run_expecting_error, run_successfully
from support.forked import FORK_CONTEXT, PRELOADED_MODULES, ForkedCommand, run_command
from support.paths import STRICT_MODEL, TESTS_DIRECTORY
from support.recipes import NARROW_DECODER
from support.samples import make_shape_images, write_coco, write_files

from kindof.config.model_spec import FORMAT_VERSION

pytestmark = pytest.mark.skipif(FORK_CONTEXT is None, reason="needs fork and SIGKILL")

BACKBONE = "example/tiny-dinov2"
RECIPE = {"epochs": 1, "refiner_epochs": 1, "head_epochs": 1, "queries": 64, "hidden": 16, "size": 84}
TRAIN = f"train data --recipe recipe.yaml --backbone {BACKBONE} --device cpu --out out"
LEARN = "learn more --model example/shapes --epochs 1 --device cpu --out out"
DISCOVER = "discover data --model example/shapes --pytorch --device cpu --threshold 0.01 --out out"
EXPORT = "export --model example/shapes --check image.png --out out"
PREDICT = "predict image.png --device cpu --json - --model"


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """A directory with data sets, and a Hugging Face cache of the stored model and its backbone."""
    root = tmp_path_factory.mktemp("template")
    with ZipFile(TESTS_DIRECTORY / "stored" / "format-1.zip") as archive:
        archive.extractall(root)
    next(root.glob("*.png")).rename(root / "image.png")
    shutil.copytree(root / "model", root / "hub/models--example--shapes/snapshots" / ("2" * 40))
    write_files(
        root, {"hub/models--example--shapes/refs/main": "2" * 40, "recipe.yaml": RECIPE | NARROW_DECODER}
    )
    write_files(root, {"wide.yaml": RECIPE})  # for the stored model's decoder
    write_coco(root / "data", make_shape_images(4, seed=1))
    write_coco(root / "more", make_shape_images(4, 2, {"green": (30, 200, 30)}), ["green"])
    with socket.socket() as unused_socket, pytest.MonkeyPatch.context() as patch:
        unused_socket.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith("HF_") or "proxy" in name.lower()]:
            patch.delenv(name)
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        patch.setenv("HF_HOME", str(root))
        patch.setenv("OMP_NUM_THREADS", "1")
        FORK_CONTEXT.set_forkserver_preload(PRELOADED_MODULES)
        forkserver.ensure_running()
        patch.undo()
        run_successfully(
            f"{PREDICT} example/shapes", root
        )  # every test's cache starts with these compiled graphs
        yield root


def copy_template(template_directory, directory):
    for name in ("data", "more", "model", "cache"):
        shutil.copytree(template_directory / name, directory / name)
    for name in ("recipe.yaml", "wide.yaml", "image.png"):
        shutil.copy(template_directory / name, directory)
    return directory


@pytest.fixture
def workspace(template_directory, tmp_path):
    return copy_template(template_directory, tmp_path)


@pytest.fixture(scope="module")
def run_baseline(template_directory, tmp_path_factory):
    """A function that runs a command line once without faults, and returns its directory and its result."""
    runs = {}

    def run_once(command_line):
        if command_line not in runs:
            directory = copy_template(template_directory, tmp_path_factory.mktemp("baseline"))
            runs[command_line] = directory, run_successfully(command_line, directory)
        return runs[command_line]

    return run_once


def run_until_killed(command_line, template_directory, directory, write_index, **options):
    copy_template(template_directory, directory)
    assert run_command(command_line, directory, kill_at=write_index, **options).exit_code == -signal.SIGKILL
    return directory


@pytest.mark.parametrize("command_line", [TRAIN, LEARN], ids=["train", "learn"])
def test_killed_run_resumes_to_identical_model(template_directory, run_baseline, tmp_path, command_line):
    for index, write_index in enumerate(choose_kill_points(run_baseline, command_line, 2)):
        directory = run_until_killed(command_line, template_directory, tmp_path / str(index), write_index)
        if (directory / "out/checkpoint.pt").exists() and not (directory / "out/model.json").exists():
            assert "an unfinished run; repeat its command with --resume" in run_expecting_error(
                f"{PREDICT} out", directory
            )
        run_successfully(f"{command_line} --resume", directory)
        assert read_files(directory / "out") == read_files(
            run_baseline(command_line)[0] / "out"
        )  # including no temporary files


def test_killed_discover_produces_identical_groups(template_directory, run_baseline, tmp_path):
    expected = read_files(run_baseline(DISCOVER)[0] / "out")
    assert json.loads(expected["groups.json"])["annotations"]
    for index, write_index in enumerate(choose_kill_points(run_baseline, DISCOVER, 2)):
        directory = run_until_killed(DISCOVER, template_directory, tmp_path / str(index), write_index)
        run_successfully(DISCOVER, directory)
        actual = {
            name: data for name, data in read_files(directory / "out").items() if ".partial-" not in name
        }
        assert actual.keys() == expected.keys()
        assert all(actual[name] == expected[name] for name in actual if name != "objects.csv")


def reuse_graph(file):
    """Replace tracing with a copy of `file`, and skip verification. Both are slow."""
    from kindof.exporting import onnx_graph, verification

    onnx_graph.write_graph = lambda _, path: shutil.copy(file, path)
    verification.verify_export = lambda *_: verification.Agreement(1, 1, 0)


def test_killed_export_is_complete_or_not_loadable(template_directory, run_baseline, tmp_path):
    previous_export = run_baseline(EXPORT)[0] / "out"
    command_line = f"{EXPORT} --overwrite"
    setup = partial(reuse_graph, previous_export / "model.onnx")
    workspace = copy_template(template_directory, tmp_path)
    write_files(shutil.copytree(previous_export, workspace / "out"), {"notes.txt": "mine"})
    expected = read_files(workspace / "out")
    total = run_successfully(command_line, workspace, setup=setup).write_count
    for write_index in [*Random(0).sample(range(total), 3), total - 5]:
        assert (
            run_command(command_line, workspace, kill_at=write_index, setup=setup).exit_code
            == -signal.SIGKILL
        )
        remaining = {
            name: data for name, data in read_files(workspace / "out").items() if not name.startswith(".")
        }
        assert remaining == expected or ("labels.json" not in remaining and remaining["notes.txt"] == b"mine")
        run_successfully(command_line, workspace, setup=setup)
        assert read_files(workspace / "out") == expected


def fill_disk_before_saving_memory():
    import resource

    from kindof.model.feature_memory import FeatureMemory

    def save_memory(*arguments, save=FeatureMemory.save):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        save(*arguments)

    FeatureMemory.save = save_memory


def test_full_disk_preserves_old_model_and_checkpoint(workspace, run_baseline):
    old = read_files(shutil.copytree(workspace / "model", workspace / "out"))
    command_line = f"{TRAIN} --overwrite"
    error_message = run_expecting_error(command_line, workspace, max_file_bytes=100_000)
    assert (
        "not enough disk space to write out/checkpoint.pt" in error_message
        and "free some space" in error_message
    )
    assert read_files(workspace / "out") == old

    assert "not enough disk space to write" in run_expecting_error(
        command_line, workspace, setup=fill_disk_before_saving_memory
    )
    remaining = read_files(workspace / "out")
    assert remaining.pop("checkpoint.pt") and remaining == old
    run_successfully(f"{TRAIN} --resume", workspace)
    assert read_files(workspace / "out") == read_files(run_baseline(TRAIN)[0] / "out")


def fill_disk_with_logs():
    import resource

    from kindof.training.trainer import Trainer

    def log_repeatedly(*arguments, log=Trainer.log_scalar):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
        for _ in range(200):
            log(*arguments)

    Trainer.log_scalar = log_repeatedly


def test_full_disk_during_logging_is_reported(workspace):
    error_message = run_expecting_error(TRAIN, workspace, setup=fill_disk_with_logs)
    assert "not enough disk space to write out (" in error_message and "--resume" in error_message


@pytest.mark.parametrize(
    ("command_line", "max_file_bytes"), [(LEARN, 100_000), (EXPORT, 2000)], ids=["learn", "export"]
)
def test_full_disk_is_reported_and_leaves_no_files(workspace, run_baseline, command_line, max_file_bytes):
    setup = partial(reuse_graph, workspace / "image.png")
    assert "kindof: not enough disk space to write out" in run_expecting_error(
        command_line, workspace, max_file_bytes=max_file_bytes, setup=setup
    )
    assert not [*workspace.glob("out/*"), *workspace.glob(".partial*")]


def test_discover_continues_after_disk_space_is_freed(workspace, run_baseline):
    assert "out/.passes/" in run_expecting_error(DISCOVER, workspace, max_file_bytes=20_000)
    run_successfully(DISCOVER, workspace)
    assert (workspace / "out/groups.json").read_bytes() == (
        run_baseline(DISCOVER)[0] / "out/groups.json"
    ).read_bytes()


def test_unwritable_cache_does_not_change_result(workspace, run_baseline):
    write_files(workspace, {"cache/features": "a file", "cache/mined": "a file"})
    assert (
        run_successfully(TRAIN, workspace).output.count("is full or read-only, so work will be repeated") == 1
    )
    assert read_files(workspace / "out") == read_files(run_baseline(TRAIN)[0] / "out")
    assert "set KINDOF_CACHE to another directory" in run_expecting_error(
        f"{TRAIN}2", workspace, cache_directory="image.png"
    )


def test_corrupt_and_swapped_cache_entries_are_recomputed(workspace, run_baseline):
    baseline_directory = run_baseline(TRAIN)[0]
    shutil.copytree(baseline_directory / "cache", workspace / "cache", dirs_exist_ok=True)
    flipped, truncated, swapped, other, *_ = sorted((workspace / "cache/features").iterdir())
    for file in (flipped, *(workspace / "cache/mined").iterdir()):
        flip_bit(file)
    truncated.write_bytes(bytes(4))
    shutil.copy(other, swapped)
    run_successfully(TRAIN, workspace)
    assert read_files(workspace / "out") == read_files(baseline_directory / "out")
    assert read_files(workspace / "cache/features") == read_files(baseline_directory / "cache/features")


def change_image_decoder_digest():
    from kindof.system import filesystem

    def compute_digest(path, compute=filesystem.compute_file_digest):
        return compute(Path(__file__) if path.name == "image_io.py" else path)

    filesystem.compute_file_digest = compute_digest


def test_changed_image_decoder_invalidates_features(workspace, run_baseline):
    shutil.copytree(run_baseline(TRAIN)[0] / "cache", workspace / "cache", dirs_exist_ok=True)
    assert (
        "0 are cached, 9 will be"
        in run_successfully(TRAIN, workspace, setup=change_image_decoder_digest).output
    )


def test_corrupt_checkpoint_is_rejected(workspace, run_baseline):
    run_command(TRAIN, workspace, kill_at=run_baseline(TRAIN)[1].write_count - 8)
    flip_bit(workspace / "out/checkpoint.pt")
    assert "checkpoint.pt is damaged; start again with --overwrite" in run_expecting_error(
        f"{TRAIN} --resume", workspace
    )


def replace_image_before_caching():
    from kindof.training.inputs import FeatureCache

    def replace_and_prepare(*arguments, prepare=FeatureCache.prepare):
        shutil.copy("image.png", "data/0.png")
        prepare(*arguments)

    FeatureCache.prepare = replace_and_prepare


def test_modified_image_is_not_cached_under_old_digest(workspace, template_directory, run_baseline):
    error_message = run_expecting_error(TRAIN, workspace, setup=replace_image_before_caching)
    assert "0.png changed during the run; restore it and --resume" in error_message
    assert "had other data or options" in run_expecting_error(f"{TRAIN} --resume", workspace)
    shutil.copy(template_directory / "data/0.png", workspace / "data")
    run_successfully(f"{TRAIN} --resume", workspace)
    assert read_files(workspace / "out") == read_files(run_baseline(TRAIN)[0] / "out")

    shutil.copy(workspace / "image.png", workspace / "data/0.png")
    # The image itself, its mirror image and the mosaic are new.
    assert (
        "Features of 9 views take 0.0 GB: 6 are cached, 3 will be"
        in run_successfully(f"{TRAIN}2", workspace).output
    )


def test_concurrent_runs_on_small_cache_match_single_runs(workspace, run_baseline):
    lines = {"out1": TRAIN, "out2": TRAIN, "out3": LEARN}
    jobs = [
        ForkedCommand(f"{command_line}{out[-1]} --cache-gb 0.0001", workspace)
        for out, command_line in lines.items()
    ]
    assert [(result.exit_code, result.connections) for result in map(ForkedCommand.wait, jobs)] == [
        (0, [])
    ] * 3
    for out, command_line in lines.items():
        assert read_files(workspace / out) == read_files(run_baseline(command_line)[0] / "out")
    assert not list((workspace / "cache/locks").iterdir())


def clear_cache_before_mining():
    import kindof
    from kindof.training.stages.mine import MineBoxes

    def clear_and_mine(*arguments, mine=MineBoxes.run):
        assert kindof.clear_cache()["features"].file_count == 9
        mine(*arguments)

    MineBoxes.run = clear_and_mine


def test_clearing_cache_during_run_does_not_change_result(workspace, run_baseline):
    run_successfully(TRAIN, workspace, setup=clear_cache_before_mining)
    assert read_files(workspace / "out") == read_files(run_baseline(TRAIN)[0] / "out")


def copy_backbone_to_directory(template_directory, workspace):
    """Copy the model's backbone from the hub cache to a directory, point the model at it, and return it."""
    from kindof.networks.backbones.pretrained import compute_directory_revision

    directory = shutil.copytree(
        next(template_directory.glob("hub/*tiny-dinov2/snapshots/*")), workspace / "backbone"
    )
    update_json(
        workspace / "model/model.json",
        backbone={"id": str(directory), "revision": compute_directory_revision(directory)},
    )
    return directory


def update_json(file, **changes):
    old = json.loads(file.read_text())
    new = {key: old.get(key, {}) | v if isinstance(v, dict) else v for key, v in changes.items()}
    file.write_text(json.dumps(old | new))


def test_modified_backbone_invalidates_features_and_old_model(workspace, template_directory):
    directory = copy_backbone_to_directory(template_directory, workspace)
    command_line = TRAIN.replace(BACKBONE, "backbone")
    run_successfully(command_line, workspace)
    flip_bit(directory / "model.safetensors")
    assert "0 are cached" in run_successfully(f"{command_line}2", workspace).output
    # Compiled, the first model still has its own backbone in the cache.
    assert f"no longer in {directory}; restore it" in run_expecting_error(
        f"{PREDICT} out --pytorch", workspace
    )


@pytest.mark.parametrize(
    ("file", "command_line"),
    [
        ("model.json", f"{PREDICT} model"),
        ("model.safetensors", f"{PREDICT} model"),
        ("model.safetensors", "train data --from model --out out"),
        ("model.safetensors", "export --model model --out out"),
        ("memory.safetensors", "discover data --model model --device cpu --out out"),
        ("seen.safetensors", "learn more --model model --out out"),
    ],
)
def test_truncated_model_is_rejected_before_any_output(workspace, file, command_line):
    os.truncate(workspace / "model" / file, (workspace / "model" / file).stat().st_size - 9)
    assert f"model/{file} is damaged; copy or download the model again" in run_expecting_error(
        command_line, workspace
    )
    assert not (workspace / "out").exists()


@pytest.mark.parametrize(
    ("version", "hint"), [(FORMAT_VERSION + 1, "upgrade kindof"), (0, "not a kindof model")]
)
def test_unsupported_format_version_is_reported_before_other_errors(workspace, version, hint):
    update_json(workspace / "model/model.json", format_version=version, classes=None, future=1)
    for command_line in (f"{PREDICT} model", "learn more --model model --out out", "taxonomy show model"):
        assert hint in run_expecting_error(command_line, workspace)


def test_run_cannot_overwrite_its_initial_model(workspace):
    assert "choose another --out" in run_expecting_error(
        "train data --from model --out model --overwrite", workspace
    )


class CodeExecutionProbe:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_loading_model_executes_none_of_its_code(workspace, template_directory):
    code = "open('ran', 'w')\nHead = Model = Config = object"
    pickled = pickle.dumps(CodeExecutionProbe(), 2)
    backbone = next(template_directory.glob("hub/*tiny-dinov2/snapshots/*"))
    directory = shutil.copytree(backbone, workspace / "backbone")
    write_files(workspace, {"own.py": code, "model/own.py": code, "backbone/own.py": code})
    write_files(workspace, {"model/checkpoint.pt": pickled, "backbone/pytorch_model.bin": pickled})
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    update_json(directory / "config.json", auto_map=classes, attn_implementation="example/kernels")

    def run_predict():
        from kindof.networks.backbones.pretrained import compute_directory_revision

        update_json(
            workspace / "model/model.json",
            backbone={"id": str(directory), "revision": compute_directory_revision(directory)},
        )
        result = run_command(f"{PREDICT} model --pytorch", workspace)
        assert not result.connections and not (workspace / "ran").exists()
        return result

    assert json.loads(run_predict().output.splitlines()[0])["detections"][0]["label"] == "red"
    update_json(directory / "config.json", model_type="own")
    assert "the backbone in" in run_predict().output
    update_json(directory / "config.json", model_type="dinov2")
    (directory / "model.safetensors").unlink()
    assert "the backbone in" in run_predict().output
    (workspace / "model/model.safetensors").write_bytes(pickled)
    assert run_predict().exit_code == 1
    update_json(workspace / "model/model.json", recipe={"head": "own:Head"})
    assert "if you trust it, give --head own:Head" in run_predict().output


def use_two_class_benchmark():
    import kindof
    from kindof.benchmarking.tasks import TASK_CLASSES

    TASK_CLASSES["s-owodb"] = [["cat"], ["dog"]]
    kindof.Detector.load = partial(kindof.Detector.load, compiled=False)


@pytest.mark.parametrize(
    "command_line",
    [
        *(TRAIN, LEARN, DISCOVER, EXPORT),
        f"{PREDICT} example/shapes --pytorch --out out --profiles",
        f"{PREDICT} coco --text helmet",
        "train data --from example/shapes --recipe wide.yaml --device cpu --out out --show-mined mined",
        "eval data --model example/shapes --device cpu",
        "taxonomy build cat,dog --yes --out tree.yaml",
        *("taxonomy show example/shapes", "recipe", "cache", "cache clear"),
    ],
    ids=lambda command_line: " ".join(command_line.split()[:3]),
)
def test_commands_open_no_connection_when_downloads_are_cached(run_baseline, command_line):
    assert run_baseline(command_line)[1].connections == []


def test_benchmark_opens_no_connection(workspace):
    pets = {"cat": (220, 30, 30), "dog": (30, 30, 220)}
    for seed, split in enumerate(["train", "test"]):
        write_coco(workspace / "sets/coco" / split, make_shape_images(4, seed, pets), pets)
    options = f"--data sets --recipe recipe.yaml --backbone {BACKBONE} --device cpu --out out"
    run_successfully(f"benchmark s-owodb --tasks 1 {options}", workspace, setup=use_two_class_benchmark)


@pytest.mark.parametrize(
    ("command_line", "missing"),
    [
        (f"{PREDICT} {STRICT_MODEL}", "backbone 'facebook/dinov2-small'"),
        ("train data --from none --out out", "backbone 'facebook/dinov2-small'"),
        (f"{PREDICT} example/other", "model 'example/other'"),
    ],
)
def test_offline_error_names_missing_download(workspace, command_line, missing):
    error_message = run_expecting_error(command_line, workspace)
    assert (
        f"{missing} is not a directory, and cannot be downloaded; check the name and the network"
        in error_message
    )
    assert not (workspace / "out").exists()
