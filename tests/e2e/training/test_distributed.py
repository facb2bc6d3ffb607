"""Training on two processes under torchrun. Run as a script, this file is the worker."""

import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from accelerate import Accelerator
from support.launcher import launch_torchrun, wait_for_output
from support.recipes import PAPER_RECIPES, make_tiny_recipe
from support.samples import CLASS_COLORS, make_shape_images, write_coco

import kindof
from kindof import KindofError
from kindof.config import ModelSpec
from kindof.system import distributed
from kindof.training import pipeline, trainer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")

RECIPES = ("strict", "unfrozen", *PAPER_RECIPES)


class Runs(NamedTuple):
    """The records of `record_training` for a single process, and for each of two ranks."""

    root: Path
    single_process: dict
    rank_0: dict
    rank_1: dict


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors if tensor is not None])


def record_training(root, output_directory, names, backbones, patch, on_step=lambda: None):
    """Train each of `names`, and return this process's gradient at every step and its final weights."""
    records = {}
    clip_gradients = Accelerator.clip_grad_norm_
    save_model = pipeline.save_trained_model

    def record_gradient(self, parameters, max_norm):
        parameters = list(parameters)
        records[name]["gradients"].append(flatten_tensors(parameter.grad for parameter in parameters))
        on_step()
        return clip_gradients(self, parameters, max_norm)

    def record_weights(directory, state, *arguments):
        records[name]["weights"] = flatten_tensors(state.model.state_dict().values())
        return save_model(directory, state, *arguments)

    patch.setattr(Accelerator, "clip_grad_norm_", record_gradient)
    patch.setattr(pipeline, "save_trained_model", record_weights)
    for name in names:
        records[name] = {"gradients": []}
        model_directory = output_directory / name
        if name == "learn":
            previous_model = output_directory / "prob"
            kindof.learn(
                root / "new", model_directory, model=previous_model, replay=root / "data", device="cpu"
            )
            continue
        overrides = {"precision": "fp32", "refiner_epochs": 1, "training": {"min_refiner_steps": 2}}
        recipe = make_tiny_recipe(name.removeprefix("interrupted "), backbones, **overrides)
        if not recipe.has_frozen_features:
            recipe = recipe.changed(dropout=0)
        kindof.train(root / "data", model_directory, recipe=recipe, device="cpu", resume=True)
    return records


def run_worker(root, *backbones):
    """Train every recipe. On the first attempt, rank 1 is killed in the third of TARO's four steps."""
    is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    step_count = 0

    def kill_at_third_step():
        nonlocal step_count
        step_count += 1
        if is_first_attempt and distributed.get_rank() == 1 and step_count == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    patch = pytest.MonkeyPatch()
    if is_first_attempt:
        patch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(trainer, "CHECKPOINT_TIME_RATIO", 0)
    names = ["interrupted taro", *RECIPES, "learn"]
    records = record_training(root, root / "two", names, backbones, patch, kill_at_third_step)
    try:
        kindof.train(
            root / "data", root / "odd", recipe=make_tiny_recipe("taro", backbones, batch=3), device="cpu"
        )
    except KindofError as error:
        records["odd_batch_error"] = str(error)
    torch.save(records, root / f"{distributed.get_rank()}.pt")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_backbones):
    """Images have zero to two objects, so that the shards of a batch differ in object count."""
    root = tmp_path_factory.mktemp("distributed")
    images = make_shape_images(16, seed=1)
    write_coco(
        root / "data/train", [(image, objects[: index % 3]) for index, (image, objects) in enumerate(images)]
    )
    write_coco(root / "data/valid", make_shape_images(5, seed=2))
    write_coco(root / "new", make_shape_images(6, 3, CLASS_COLORS | {"green": (30, 220, 30)}), ["green"])
    preload = "kindof.training, transformers.models.dinov2.modeling_dinov2"
    arguments = __file__, root, *tiny_backbones
    wait_for_output(launch_torchrun(*arguments, options=["--max-restarts=1"], preload=preload))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KINDOF_CACHE", str(root / "cache"))  # excludes the boxes that the two ranks mined
        single_process = record_training(root, root / "one", ["taro", "strict"], tiny_backbones, patch)
    return Runs(root, single_process, torch.load(root / "0.pt"), torch.load(root / "1.pt"))


@pytest.mark.parametrize("name", [*RECIPES, "learn"])
def test_ranks_end_with_equal_weights(runs, name):
    assert torch.equal(runs.rank_0[name]["weights"], runs.rank_1[name]["weights"])
    gradients = runs.rank_0[name]["gradients"]
    assert gradients and all(gradient.any() for gradient in gradients)


def test_killed_run_resumes_to_the_same_weights(runs):
    interrupted = runs.rank_0["interrupted taro"]
    uninterrupted = runs.rank_0["taro"]
    assert 0 < len(interrupted["gradients"]) <= 2 < len(uninterrupted["gradients"])
    assert torch.equal(interrupted["weights"], uninterrupted["weights"])


@pytest.mark.parametrize("name", ["strict", "taro"])
def test_two_ranks_match_a_single_process(runs, name):
    """For `taro`, the single process accumulates two passes where each rank runs one."""
    expected = runs.single_process[name]
    actual = runs.rank_0[name]
    for expected_gradient, gradient in zip(expected["gradients"], actual["gradients"], strict=True):
        assert (expected_gradient - gradient).norm() < 0.005 * expected_gradient.norm()
    assert (expected["weights"] - actual["weights"]).abs().mean() < 1e-5
    expected_spec = ModelSpec.load(runs.root / "one" / name)
    spec = ModelSpec.load(runs.root / "two" / name)
    assert spec.validation == pytest.approx(expected_spec.validation, abs=0.1)
    assert spec.exemplars == expected_spec.exemplars
    assert spec.validation["images"] == 5


def test_batch_size_not_divisible_by_world_size_is_rejected(runs):
    for records in (runs.rank_0, runs.rank_1):
        assert "2 processes cannot share a batch of 3" in records["odd_batch_error"]


if __name__ == "__main__":
    run_worker(*map(Path, sys.argv[1:]))
