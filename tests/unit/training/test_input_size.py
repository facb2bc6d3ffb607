"""The input size that `train` selects for a transformer model."""

from pathlib import Path

import numpy as np
import pytest

from kindof import Recipe
from kindof.data import Sample
from kindof.training.initialization import choose_input_size
from kindof.training.inputs import Example, TrainingData


def make_training_data(image_side, object_sides):
    boxes = np.array([[0, 0, side, side] for side in object_sides], dtype=np.float32)
    flags = np.zeros(len(boxes), dtype=bool)
    sample = Sample(
        path=Path("0.png"),
        width=image_side,
        height=image_side,
        boxes=boxes,
        labels=("cell",) * len(boxes),
        crowd=flags,
        difficult=flags,
    )
    return TrainingData(["cell"], [1], {}, [[Example(sample, None, frozenset({"cell"}))]], [], [], [])


@pytest.mark.parametrize(
    ("image_side", "object_sides", "expected_size"),
    [
        pytest.param(1000, [60], 384, id="23 pixels at 384"),
        pytest.param(1000, [45], 512, id="17 pixels at 384 and 23 at 512"),
        pytest.param(1000, [10], 640, id="too small at every size"),
        pytest.param(1000, [5, 60, 60], 384, id="only the median counts"),
        pytest.param(600, [6], 512, id="640 would enlarge the image"),
        pytest.param(400, [4], 384, id="512 would enlarge the image"),
    ],
)
def test_size_rises_for_small_objects_in_large_images(image_side, object_sides, expected_size):
    data = make_training_data(image_side, object_sides)
    assert choose_input_size(data, Recipe.load("transformer")) == expected_size
