"""CUDA tests. The reference is eager PyTorch on the CPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.recipes import PAPER_RECIPES, make_tiny_recipe
from support.samples import CLASS_COLORS, make_shape_images, write_coco
from support.training import shorten_training

import kindof
from kindof import Detector
from kindof.portable.box_ops import box_iou
from kindof.pretraining.gradients import GradientComputer
from kindof.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

THREE_COLORS = CLASS_COLORS | {"green": (30, 200, 30)}
IMAGES = [image for image, _ in make_shape_images(12, seed=99)]


@pytest.fixture(scope="module")
def model(tmp_path_factory, shapes_data, tiny_train_options):
    return kindof.train(
        shapes_data, tmp_path_factory.mktemp("on-cuda"), **tiny_train_options | {"device": "cuda"}
    ).folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    write_coco(root / "first/train", make_shape_images(8, seed=1))
    write_coco(root / "first/valid", make_shape_images(26, seed=2))
    write_coco(root / "second", make_shape_images(18, 7, THREE_COLORS), ["green"])
    write_coco(root / "evaluation/test", make_shape_images(20, 8, THREE_COLORS), THREE_COLORS)
    return root


@pytest.mark.parametrize("options", [{}, {"precision": "fp32"}, {"compiled": False}], ids=str)
@pytest.mark.parametrize("size", [448, 280])
def test_shipped_model_matches_cpu(sample_image_directory, size, options):
    files = [
        sample_image_directory / name
        for name in ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png")
    ]
    detector = Detector.load("voc", size=size, **options)
    assert detector.device == "cuda"
    expected = Detector.load("voc", size=size, device="cpu", compiled=False).predict(files)
    for detections, cpu_detections in zip(detector.predict(files), expected, strict=True):
        best = max(cpu_detections, key=lambda d: d.score)
        match = max(detections, key=lambda d: box_iou(np.array([d.box]), np.array([best.box])).item())
        assert match.label == best.label
        assert match.score == pytest.approx(best.score, abs=0.01)
        assert match.box == pytest.approx(best.box, abs=2)


def test_result_is_independent_of_other_images_threads_and_detectors(model):
    detector = Detector.load(model)
    expected = [detector.predict(image) for image in IMAGES]
    assert len({result.detections for result in expected}) == len(IMAGES)
    assert detector.predict(IMAGES[::-1]) == expected[::-1]
    with ThreadPoolExecutor(1) as thread:  # as when a server changes its model
        for _ in range(12):  # enough for PyTorch to reuse each of its 32 streams
            loading = thread.submit(Detector.load, model)
            while not loading.done():
                assert detector.predict(IMAGES[:2]) == expected[:2]
            assert loading.result().predict(IMAGES[0]) == expected[0]
    del loading
    gc.collect()
    torch.cuda.empty_cache()
    assert detector.predict(IMAGES) == expected


def test_result_is_independent_of_caller_autocast(sample_image_directory):
    file = sample_image_directory / "astronaut.png"
    detector = Detector.load("voc", size=140, precision="fp32")
    expected = detector.predict(file, threshold=0)
    for _ in range(12):
        with torch.autocast("cuda", torch.bfloat16):
            assert Detector.load("voc", size=140, precision="fp32").predict(file, threshold=0) == expected
    gc.collect()
    torch.cuda.empty_cache()
    assert detector.predict(file, threshold=0) == expected


def test_model_trained_on_cuda_learns_class_and_runs_on_cpu(model, data, tmp_path):
    learned = kindof.learn(data / "second", tmp_path, model=model, device="cuda")
    for detector in (Detector.load(learned), Detector.load(learned, device="cpu", compiled=False)):
        rows = kindof.evaluate(data / "evaluation", model=detector).metrics.per_class
        assert {row.name for row in rows if row.known and row.ap > 80} == set(THREE_COLORS)


@pytest.mark.parametrize("name", [*PAPER_RECIPES, "unfrozen"])
def test_recipe_trains_and_learns(name, data, tiny_backbones, tmp_path, monkeypatch):
    shorten_training(monkeypatch.setattr)
    first = kindof.train(
        data / "first", tmp_path / "first", recipe=make_tiny_recipe(name, tiny_backbones), device="cuda"
    )
    report = kindof.evaluate(data / "first", model=first)
    assert report.metrics.map == pytest.approx(first.spec.validation["map"], abs=0.5)
    learned = Detector.load(
        kindof.learn(data / "second", tmp_path / "second", model=first, replay=data / "first")
    )
    assert learned.classes == ["red", "blue", "green"]
    assert 0 < len(learned.predict(IMAGES[0], threshold=0)) <= 100


@pytest.mark.parametrize(
    "mining",
    [
        {"proposals": "freesolo", "soft_labels": "tail", "gate": True, "self_training": True},
        {"proposals": "detector", "soft_labels": "knownness"},
    ],
    ids=lambda mining: mining["proposals"],
)
def test_mining_runs_and_interrupted_run_resumes(mining, data, tiny_backbones, tmp_path, monkeypatch):
    shorten_training(monkeypatch.setattr)
    recipe = make_tiny_recipe("strict", tiny_backbones, mining=mining)
    save_checkpoint = Trainer._save_checkpoint

    def save_and_interrupt(trainer):
        save_checkpoint(trainer)
        if trainer.is_finished("box head with mined boxes"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_save_checkpoint", save_and_interrupt)
        kindof.train(data / "first", tmp_path / "model", recipe=recipe, show_mined=tmp_path / "mined")
    assert any((tmp_path / "mined").iterdir())
    assert kindof.train(data / "first", tmp_path / "model", recipe=recipe, resume=True).spec.calibrated


def test_pretrain_learns_with_compiled_regions_and_one_cuda_graph_for_each_size(
    shapes_data, tiny_pretrain_options, tmp_path, monkeypatch
):
    run_pass = GradientComputer._run_pass
    captured_sizes = []

    def record_pass(computer, batch, embeddings):
        if torch.cuda.is_current_stream_capturing():
            captured_sizes.append(batch.pixels.shape[1])
        run_pass(computer, batch, embeddings)

    monkeypatch.setattr(GradientComputer, "_run_pass", record_pass)
    recipe = tiny_pretrain_options["recipe"].changed(precision="mixed")
    options = tiny_pretrain_options | {"recipe": recipe, "device": "cuda", "views": 800}
    result = kindof.pretrain(shapes_data, tmp_path / "model", **options)
    assert captured_sizes == [112, 96]
    assert result.spec.validation["map"] > 70
    assert Detector.load(result).predict(IMAGES[0])
