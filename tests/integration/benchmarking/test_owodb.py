import json
import shutil
from functools import partial

import pytest
from PIL import Image
from support.owodb import (
    CLASS_COLORS,
    TASKS,
    copy_and_edit,
    write_coco_splits,
    write_official_layout,
)
from support.recipes import NARROW_DECODER, PAPER_RECIPES, make_tiny_recipe
from support.samples import CLASS_COLORS as SHAPE_COLORS, make_shape_images, write_coco, write_files

import kindof
from kindof import KindofError, training
from kindof.benchmarking import benchmark, scoring, tasks
from kindof.benchmarking.tasks import TASK_CLASSES
from kindof.cli import run_command
from kindof.config import ModelSpec
from kindof.evaluation import bootstrap
from kindof.runtime.openvino_engine import CompiledGraph


@pytest.fixture(scope="module", autouse=True)
def four_class_tasks():
    """Also disables compilation, which would take longer than predicting on these few images."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kindof.Detector, "load", partial(kindof.Detector.load, compiled=False))
        patch.setattr(bootstrap, "RESAMPLE_COUNT", 500)
        for name in TASK_CLASSES:
            patch.setitem(TASK_CLASSES, name, TASKS)
        yield


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_coco_splits(tmp_path_factory.mktemp("data"))


@pytest.fixture
def official_layout(tmp_path):
    return write_official_layout(tmp_path / "official")


@pytest.fixture(scope="module")
def train_options(tmp_path_factory, tiny_train_options):
    recipe = {"epochs": 6, "refiner_epochs": 1, "head_epochs": 12, "head_learning_rate": 0.005}
    recipe |= {"mosaics": {2: 1}, "queries": 64, "hidden": 64, "plenty": 15}
    recipe |= NARROW_DECODER | {"training": {"min_refiner_steps": 30}}
    return tiny_train_options | {
        "recipe": write_files(tmp_path_factory.mktemp("recipe"), {"quick.yaml": recipe}) / "quick.yaml"
    }


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, data_directory, train_options):
    output_directory = tmp_path_factory.mktemp("finished")
    return output_directory, benchmark(
        "s-owodb", data_directory, output_directory, tasks=[1, 2], **train_options
    )


@pytest.fixture
def output_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run[0], tmp_path / "out")


@pytest.fixture
def forbid_training(monkeypatch):
    for name in ("train", "learn"):
        monkeypatch.setattr(training, name, lambda *_, **__: pytest.fail("training was not expected"))


def test_two_tasks_are_trained_scored_and_reported(finished_run, data_directory, tiny_backbone):
    output_directory, summary = finished_run
    first, second = summary.results
    assert [ModelSpec.load(output_directory / f"seed-0/task-{n}").classes for n in (1, 2)] == [
        TASKS[0],
        [*TASKS[0], "truck"],
    ]
    assert first.metrics["map"] > 80
    assert first.metrics["map_current"] == pytest.approx(first.metrics["map"])
    assert "map_previous" not in first.metrics
    assert second.metrics["map_task_1"] == pytest.approx(second.metrics["map_previous"])
    assert min(second.metrics["map_previous"], second.metrics["map_current"]) > 80
    for metric, (low, high) in second.intervals.items():
        assert low - 1e-3 <= second.metrics[metric] <= high + 1e-3

    model = kindof.Detector.load(output_directory / "seed-0/task-2", namer=False, device="cpu")
    assert (
        second.evaluation
        == kindof.evaluate(data_directory / "coco", model=model, previous=TASKS[0]).to_dict()
    )
    written = json.loads((output_directory / "results.json").read_text())
    assert (written["test"], written["protocol"], written["namer"]) == ("coco/test", "standard", False)
    assert written["tasks"]["2"]["map"]["mean"] == second.metrics["map"]
    assert written["track"] == written["results"][1]["track"] == "strict"
    title = (
        f"S-OWODB on coco/test (30 images), strict track, strict recipe on {tiny_backbone}, standard protocol"
    )
    assert title in (output_directory / "results.md").read_text()
    with Image.open(output_directory / "results.png") as plot:
        assert plot.size == (1200, 700)


@pytest.mark.parametrize("name", PAPER_RECIPES)
def test_paper_recipe_runs_with_replay(name, tiny_backbones, tmp_path):
    for seed, (split, count) in enumerate({"train": 12, "test": 4}.items()):
        write_coco(tmp_path / "coco" / split, make_shape_images(count, seed, CLASS_COLORS), CLASS_COLORS)
    summary = benchmark(
        "s-owodb", tmp_path, tmp_path / "out", recipe=make_tiny_recipe(name, tiny_backbones), tasks=[2]
    )
    assert f"{name} recipe on {tiny_backbones[1]}" in summary.title
    spec = ModelSpec.load(tmp_path / "out/seed-0/task-2")
    assert (spec.classes, len(spec.exemplars)) == (["cat", "dog", "truck"], 9)
    assert {"map_previous", "map_current", "unknown_recall"} <= summary.results[0].metrics.keys()


def test_second_run_reuses_models_and_results(
    finished_run, output_directory, data_directory, train_options, forbid_training, monkeypatch, capsys
):
    monkeypatch.setattr(
        scoring, "evaluate_detectors", lambda *_, **__: pytest.fail("the stored result was not reused")
    )
    assert (
        benchmark("s-owodb", data_directory, output_directory, tasks="1,2", **train_options)
        == finished_run[1]
    )
    flags = [
        f"--{name}={value}"
        for name, value in (train_options | {"data": data_directory, "out": output_directory}).items()
    ]
    assert run_command(["benchmark", "s-owodb", "--tasks", "2", *flags]) == 0
    printed = capsys.readouterr().out
    assert "Task 2" in printed
    assert f"{finished_run[1].results[1].metrics['map']:.1f}" in printed


def test_changed_protocol_or_test_set_is_evaluated_again(
    output_directory, data_directory, train_options, forbid_training, tmp_path
):
    (result,) = benchmark(
        "s-owodb",
        data_directory,
        output_directory,
        tasks=[1],
        protocol="published",
        namer=True,
        **train_options,
    ).results
    assert (result.protocol, result.namer) == ("published", True)
    assert result.metrics["map"] == result.evaluation["map_11_point"]
    shutil.copytree(data_directory / "coco/train", tmp_path / "data/coco/train")
    write_coco(tmp_path / "data/coco/test", make_shape_images(3, 9, CLASS_COLORS), CLASS_COLORS)
    (result,) = benchmark("s-owodb", tmp_path / "data", output_directory, tasks=[1], **train_options).results
    assert result.evaluation["images"] == 3


def test_changed_training_options_are_rejected(
    output_directory, data_directory, train_options, forbid_training, tmp_path
):
    for name, value in {"size": 126, "recipe": "default", "backbone": None}.items():
        with pytest.raises(KindofError, match=f"differs in its {name};"):
            benchmark("s-owodb", data_directory, output_directory, **train_options | {name: value})
    other = copy_and_edit(data_directory, tmp_path / "data", lambda content: content["annotations"].pop())
    with pytest.raises(KindofError, match="differs in its data;"):
        benchmark("s-owodb", other, output_directory, **train_options)
    with (output_directory / "seed-0/task-1/model.json").open("a") as file:
        file.write("\n")
    with pytest.raises(KindofError, match="task-2 was not learned from the model now in"):
        benchmark("s-owodb", data_directory, output_directory, **train_options)


def test_copied_model_is_accepted_only_if_it_matches(
    finished_run, data_directory, train_options, forbid_training, tmp_path
):
    shutil.copytree(finished_run[0] / "seed-0/task-1", tmp_path / "a/seed-0/task-1")
    with pytest.raises(KindofError, match="does not match task 1: its size is 112"):
        benchmark("s-owodb", data_directory, tmp_path / "a", **train_options | {"size": 448})
    assert (
        benchmark("s-owodb", data_directory, tmp_path / "a", tasks=[1], **train_options).results
        == finished_run[1].results[:1]
    )
    shutil.copytree(finished_run[0] / "seed-0/task-2", tmp_path / "b/seed-0/task-1")
    with pytest.raises(KindofError, match="does not match task 1: it has the extra classes truck"):
        benchmark("s-owodb", data_directory, tmp_path / "b", **train_options)


def test_pretrained_start_is_task_1_and_all_tasks_share_one_backbone_pass(
    pretrained_model, tmp_path, monkeypatch
):
    colors = SHAPE_COLORS | {"green": (30, 200, 30)}
    for seed, (split, count) in enumerate({"train": 16, "test": 5}.items()):
        write_coco(tmp_path / "coco" / split, make_shape_images(count, seed, colors), colors)
    start = shutil.copytree(pretrained_model, tmp_path / "start")
    spec = ModelSpec.load(start)
    spec.model_copy(update={"recipe": spec.recipe.changed(incremental={"min_box_steps": 5})}).save(start)
    monkeypatch.setitem(TASK_CLASSES, "s-owodb", [["red", "blue"], ["green"]])
    monkeypatch.setattr(tasks, "load_shipped_taxonomy", lambda: spec.taxonomy)
    monkeypatch.setattr(training, "train", lambda *_, **__: pytest.fail("Task 1 was trained again"))
    monkeypatch.setattr(kindof.Detector, "load", partial(kindof.Detector.load, compiled=True, threads=1))
    input_types = []
    run_graph = CompiledGraph.__call__
    monkeypatch.setattr(
        CompiledGraph, "__call__", lambda graph, x: input_types.append(x.dtype.name) or run_graph(graph, x)
    )

    summary = benchmark("s-owodb", tmp_path, tmp_path / "out", start=start, train_images=4, device="cpu")
    assert input_types[-15:] == ["uint8", "float32", "float32"] * 5  # one backbone and two models per image
    assert "teacher-assisted track, transformer recipe" in summary.title
    assert (
        summary.notes[0]
        == f"Task 1 is the model start, which was trained on 60 labelled images of {spec.data[0].name}."
    )
    assert summary.notes[1].startswith("Task 2 trains on 4 of the ")
    assert ModelSpec.load(tmp_path / "out/seed-0/task-2").data[-1].images == 4
    detector = kindof.Detector.load(
        tmp_path / "out/seed-0/task-2", namer=False, precision="bf16", device="cpu"
    )
    expected = kindof.evaluate(tmp_path / "coco", model=detector, previous="red,blue")
    assert summary.results[1].evaluation == expected.to_dict()


def test_labels_of_an_ancestor_are_recorded_and_refused(
    finished_run, data_directory, train_options, tmp_path
):
    recipe = kindof.Recipe.load(train_options["recipe"]).changed(epochs=1, head_epochs=1, mosaics={})
    data = write_coco(tmp_path / "data", make_shape_images(3, 0, CLASS_COLORS), ["cat"])
    options = train_options | {"recipe": recipe, "start": finished_run[0] / "seed-0/task-2"}
    assert kindof.train(data, tmp_path / "model", **options).spec.classes == ["cat"]
    with pytest.raises(KindofError, match="it or an ancestor was trained on labels of truck"):
        benchmark("s-owodb", data_directory, tmp_path / "out", start=tmp_path / "model")


def test_interrupted_task_is_resumed(output_directory, data_directory, train_options, monkeypatch):
    (output_directory / "seed-0/task-2/model.json").rename(output_directory / "seed-0/task-2/checkpoint.pt")

    def interrupt_learning(images, directory, model, resume, **_):
        assert (directory, model, resume) == (
            output_directory / "seed-0/task-2",
            output_directory / "seed-0/task-1",
            True,
        )
        raise KeyboardInterrupt

    monkeypatch.setattr(training, "learn", interrupt_learning)
    with pytest.raises(KeyboardInterrupt):
        benchmark("s-owodb", data_directory, output_directory, **train_options)


def test_title_names_the_official_list(
    official_layout, finished_run, train_options, forbid_training, tmp_path
):
    shutil.copytree(finished_run[0] / "seed-0/task-1", tmp_path / "out/seed-0/task-1")
    summary = benchmark(
        "m-owodb",
        official_layout,
        tmp_path / "out",
        lists=official_layout / "lists",
        tasks=[1],
        **train_options,
    )
    assert summary.title.startswith("M-OWODB on owod_all_task_test.txt (3 images), strict track, ")
