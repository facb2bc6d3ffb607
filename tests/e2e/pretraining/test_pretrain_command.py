"""`kindof pretrain` on two processes under torchrun. Run as a script, this file is the worker."""

import sys

import yaml
from support.launcher import launch_torchrun, wait_for_output
from support.samples import make_shape_images, write_coco

from kindof.cli import run_command
from kindof.config import ModelSpec
from kindof.pretraining.trainer import Pretrainer
from kindof.system import distributed


def test_two_processes_agree_on_progress_sizes_and_weights(tiny_pretrain_options, tmp_path):
    data = write_coco(tmp_path / "data", make_shape_images(9, seed=1))
    recipe_path = tmp_path / "recipe.yaml"
    settings = tiny_pretrain_options["recipe"].model_dump(mode="json", exclude_none=True)
    recipe_path.write_text(yaml.safe_dump(settings))
    options = "--recipe", recipe_path, "--backbone", tiny_pretrain_options["backbone"], "--device", "cpu"
    arguments = "pretrain", data, "--out", tmp_path / "model", "--minutes", 0.03, *options
    output = wait_for_output(
        launch_torchrun(
            __file__, *arguments, preload="kindof.pretraining, transformers.models.sam2.modeling_sam2"
        )
    )
    assert "Pretraining: 100%" in output
    assert output.count("The model is in") == 1
    assert ModelSpec.load(tmp_path / "model").classes == ["red", "blue"]


def run_worker():
    run_step = Pretrainer._run_step

    def run_and_compare_step(trainer, batch, embeddings):
        run_step(trainer, batch, embeddings)
        checksum = sum(parameter.double().sum().item() for parameter in trainer.student.parameters())
        first, second = distributed.gather_results(lambda: (trainer.progress, batch.pixels.shape, checksum))
        assert first == second
        assert len(set(distributed.gather_results(lambda: batch.noise.sum().item()))) == 2

    Pretrainer._run_step = run_and_compare_step
    sys.exit(run_command(sys.argv[1:]))


if __name__ == "__main__":
    run_worker()
