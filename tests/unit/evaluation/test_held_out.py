from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from kindof.config.model_spec import SEEN_FILE
from kindof.data import DataSource, compute_fingerprint, load_fingerprints, save_fingerprints
from kindof.evaluation.held_out import report_seen_images, select_held_out


@pytest.fixture
def dataset(tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    (directory / "classes.txt").write_text("dog")
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(5, 32, 32), dtype=np.uint8)):
        Image.fromarray(pixels).save(directory / f"{index}.png")
        (directory / f"{index}.txt").write_text("0 0.5 0.5 0.2 0.2")
    source = DataSource(directory)
    return source.read_split(source.get_test_split())


@pytest.fixture
def record_run(dataset, tmp_path):
    """Return a function that records a run on images of `dataset`. Each run inherits the previous one."""
    path = tmp_path / SEEN_FILE

    def record(training_indices, validation_indices):
        fingerprints = [compute_fingerprint(sample.path) for sample in dataset.samples]
        training = [fingerprints[index] for index in training_indices]
        validation = [fingerprints[index] for index in validation_indices]
        save_fingerprints(training, validation, path, load_fingerprints(path) or [])
        return SimpleNamespace(model_directory=tmp_path)

    return record


@pytest.mark.parametrize(
    ("runs", "is_only_split", "expected_indices"),
    [
        pytest.param([([0, 1, 2], [3])], True, [3, 4], id="held-out and new images"),
        pytest.param([([0, 1, 2], [3])], False, [3, 4], id="one directory as train and val"),
        pytest.param([([0, 1, 2], [])], True, [0, 1, 2, 3, 4], id="too few images to hold any out"),
        pytest.param([([0], [3])], False, [0, 1, 2, 3, 4], id="test split with one duplicate"),
        pytest.param([([0, 1, 2], [3, 4]), ([3], [])], True, [4], id="held out, then trained on"),
        pytest.param([([0, 1, 2], [3, 4]), ([], [0, 3])], True, [3, 4], id="trained on, then replayed"),
        pytest.param([(range(5), []), (range(4), [4])], True, [4], id="initial model trained on all"),
    ],
)
def test_training_images_are_excluded(dataset, record_run, runs, is_only_split, expected_indices):
    *_, detector = [record_run(*run) for run in runs]
    samples = select_held_out(dataset, [detector], is_only_split).samples
    assert samples == [dataset.samples[index] for index in expected_indices]


def test_images_are_counted_by_role(dataset, record_run, caplog):
    assert report_seen_images([record_run([0, 1, 2], [3])], dataset.samples) == [(3, 0, 1)]
    assert "3 of these 5 images were among the model's training images" in caplog.text


def test_record_without_roles_opens_and_is_not_called_training(dataset, record_run, tmp_path, caplog):
    detector = record_run([0, 1, 2], [3])
    save_file({"images": load_file(tmp_path / SEEN_FILE)["images"]}, tmp_path / SEEN_FILE)
    assert select_held_out(dataset, [detector], is_only_split=True) is dataset
    assert report_seen_images([detector], dataset.samples) == [(0, 4, 0)]
    assert "trained or validated on 4" in caplog.text
