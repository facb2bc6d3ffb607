"""Training: `train` and `learn` run a pipeline of stages and write a model directory."""

from kindof.training.learn_classes import learn
from kindof.training.output_directory import TrainingResult
from kindof.training.train_model import train

__all__ = ["TrainingResult", "learn", "train"]
