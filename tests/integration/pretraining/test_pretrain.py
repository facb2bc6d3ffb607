"""`pretrain` on the shapes data, with a tiny backbone and tiny random teachers."""

import logging
import signal

import pytest
import torch
from safetensors.torch import load_file
from support.pretraining import SENSES, make_pretraining_recipe
from support.samples import CLASS_COLORS, make_shape_images, write_coco
from support.training import shorten_training
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kindof
from kindof import Detector, KindofError
from kindof.config import ModelSpec, Thresholds
from kindof.config.model_spec import MODEL_FILES
from kindof.heads.calibrator import JointCalibrator
from kindof.model.files import read_namer_senses
from kindof.pretraining.trainer import Pretrainer

THREE_COLORS = CLASS_COLORS | {"green": (30, 200, 30)}


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    write_coco(root / "train", make_shape_images(10, seed=1))
    write_coco(root / "valid", make_shape_images(2, seed=2))
    return root


def test_model_learns_the_shapes_and_has_every_file(pretrained_model):
    assert {path.name for path in pretrained_model.iterdir()} == {*MODEL_FILES, "logs"}
    spec = ModelSpec.load(pretrained_model)
    assert spec.calibrated
    assert list(spec.look_alike_classes) == spec.classes
    assert spec.validation["map"] > 70
    assert read_namer_senses(pretrained_model / "namer.safetensors") == list(SENSES.values())
    image, objects = make_shape_images(1, seed=99)[0]
    detections = Detector.load(pretrained_model, device="cpu", compiled=False).predict(image)
    assert {d.label for d in detections if d.known} == {name for name, _ in objects}


def test_unknown_cutoff_follows_the_validation_images_and_not_the_default_threshold(pretrained_model):
    spec = ModelSpec.load(pretrained_model)
    weights = load_file(pretrained_model / "model.safetensors")
    shift = weights["calibrator.unknown.bias"] - JointCalibrator.initial_weights[1]["bias"]
    cutoff = (torch.tensor(spec.thresholds.unknown).logit() - shift).sigmoid().item()
    assert spec.recipe.calibration.min_unknown_threshold - 0.01 < cutoff < Thresholds().known - 0.01


def test_log_has_the_losses_and_the_validation_curve(pretrained_model):
    events = EventAccumulator(str(pretrained_model / "logs")).Reload()
    assert [event.step for event in events.Scalars("validation/mAP")] == [240, 480]
    semantic_losses = [event.value for event in events.Scalars("pretraining/semantic")]
    assert semantic_losses[0] == 0  # the first phase has labels only
    assert 0 < semantic_losses[-1] < max(semantic_losses)


def test_train_with_sam_proposals_and_learn_start_from_it(
    pretrained_model, small_data, tiny_teachers, tmp_path, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "kindof")
    recipe = make_pretraining_recipe(tiny_teachers)
    shorten_training(monkeypatch.setattr)
    options = {"recipe": recipe, "proposals": "sam", "epochs": 1, "device": "cpu"}
    trained = kindof.train(small_data, tmp_path / "trained", start=pretrained_model, **options)
    mined_counts = [record.args[0] for record in caplog.records if record.msg.startswith("Mined")]
    assert mined_counts[0] > 0
    monkeypatch.undo()  # the proposals need their full schedule to cover a new color
    green = write_coco(tmp_path / "green", make_shape_images(4, 7, THREE_COLORS), ["green"])
    learned = kindof.learn(green, tmp_path / "learned", model=trained, epochs=1, device="cpu")
    assert learned.spec.classes == ["red", "blue", "green"]


def test_interrupted_run_resumes_to_the_same_weights(
    small_data, tiny_pretrain_options, tmp_path, monkeypatch
):
    options = tiny_pretrain_options | {"views": 32}
    expected = kindof.pretrain(small_data, tmp_path / "expected", **options).folder
    run_step = Pretrainer._run_step

    def interrupt_step(trainer, *arguments):
        if trainer.view_count in (0, 8, 20):  # one in each phase
            signal.raise_signal(signal.SIGINT)
        run_step(trainer, *arguments)

    monkeypatch.setattr(Pretrainer, "_run_step", interrupt_step)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                kindof.pretrain(small_data, tmp_path / "resumed", resume=True, **options)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    with pytest.raises(KindofError, match="other data or options"):
        kindof.pretrain(small_data, tmp_path / "resumed", resume=True, **options | {"views": 64})
    resumed = kindof.pretrain(small_data, tmp_path / "resumed", resume=True, **options).folder
    for name in ("model.safetensors", "backbone.safetensors", "namer.safetensors"):
        torch.testing.assert_close(load_file(resumed / name), load_file(expected / name), rtol=0, atol=0)


def test_continues_a_model_by_the_clock_with_more_data_sets_and_unlabelled_images(
    pretrained_model, small_data, tiny_teachers, tmp_path
):
    green = write_coco(tmp_path / "green", make_shape_images(4, 7, THREE_COLORS), ["green"])
    unlabelled = write_coco(tmp_path / "unlabelled", make_shape_images(4, 8))
    recipe = make_pretraining_recipe(tiny_teachers, pretraining={"cpu": {"max_workers": 1}})
    options = {"recipe": recipe, "unlabelled": unlabelled, "minutes": 0.01, "device": "cpu"}
    result = kindof.pretrain([small_data, green], tmp_path / "model", start=pretrained_model, **options)
    assert result.spec.classes == ["red", "blue", "green"]
    assert result.spec.origin.name == pretrained_model.name
    before, after = (load_file(path / "backbone.safetensors") for path in (pretrained_model, result.folder))
    assert torch.equal(before["blocks.0.qkv.bias"], after["blocks.0.qkv.bias"])  # frozen on a CPU
    assert not torch.equal(before["blocks.3.qkv.bias"], after["blocks.3.qkv.bias"])


@pytest.mark.parametrize("use_siglip", [False, True])
def test_another_model_can_be_the_detector_and_the_namer_needs_only_siglip(
    pretrained_model, small_data, tiny_pretrain_options, tmp_path, monkeypatch, use_siglip
):
    detector = Detector.load(pretrained_model, device="cpu", compiled=False)
    monkeypatch.setattr(Detector, "load", lambda model, device, size: {("other", 96): detector}[model, size])
    teachers = {"sam": "./missing"} | ({} if use_siglip else {"siglip": "none"})
    pretraining = {"detector": "other", "detector_size": 96, "embedding": {"image_cost": 0.1}}
    pretraining |= {"self_training": {"budget_fraction": 0}}
    recipe = tiny_pretrain_options["recipe"].changed(pretraining=pretraining, mining={"teachers": teachers})
    options = tiny_pretrain_options | {"recipe": recipe, "proposals": "detector", "views": 8}
    result = kindof.pretrain(small_data, tmp_path / "model", **options)
    assert (result.folder / "namer.safetensors").exists() == use_siglip
    if use_siglip:
        events = EventAccumulator(str(result.folder / "logs")).Reload()
        assert events.Scalars("pretraining/semantic")[-1].value > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 0}, "minutes"),
        ({"minutes": float("nan")}, "minutes"),
        ({"views": -1}, "views"),
        ({"proposals": "freesolo"}, "proposals"),
        ({"proposals": "none", "unlabelled": "images"}, "only for mining"),
        ({"recipe": "taro"}, "needs the transformer network"),
        ({"size": 8}, "size must be"),
        ({"start": "./missing"}, "no model"),
        ({"classes": "purple", "proposals": "none"}, "purple"),
    ],
)
def test_invalid_option_is_reported_before_any_file_is_written(
    small_data, tiny_pretrain_options, tmp_path, options, message
):
    with pytest.raises(KindofError, match=message):
        kindof.pretrain(small_data, tmp_path / "model", **tiny_pretrain_options | options)
    assert not (tmp_path / "model").exists()
